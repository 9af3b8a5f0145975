"""The names within a step's folder that mean the same to the executor and to steps."""

META = ".stepstone"
SUMMARY_FILE = "summary.txt"
DATASET_CARD_FILE = ".huggingface.yaml"  # It tells the `datasets` library which files hold records.
