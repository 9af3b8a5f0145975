"""Copy into a run's folder what its weights need to be used without the run's inputs."""

from infra.storage import store_for
from steps.config.mixture import folder_of
from steps.config.resolved_run import ResolvedRun
from steps.formats.huggingface.model_settings import keep_initial_model
from steps.formats.tokens.chat_template import INITIAL_MODEL, read_chat_format, write_chat_format
from steps.formats.tokens.run_conversations import trained_tokens
from steps.formats.tokens.tokenizer_files import TOKENIZER_FILES


def keep_encoding(run: ResolvedRun) -> None:
    """Keep the tokenizer, the chat template, and the settings of the model that the run started from."""
    caches = [folder_of(tokens) for _, tokens in sorted(trained_tokens(run.data.mixture).items())]
    for name in TOKENIZER_FILES:
        if data := store_for(caches[0]).read(f"{caches[0]}/{name}"):
            store_for(run.folder).write(f"{run.folder}/{name}", data)
    branch = run.start.branch
    if source := f"{branch.run}/{INITIAL_MODEL}" if branch else run.start.initial_weights:
        keep_initial_model(source, run.folder)
    folders = [*caches, branch.run] if branch else caches
    if chat := next(filter(None, map(read_chat_format, folders)), None):
        write_chat_format(run.folder, chat)
