"""A function that remembers earlier records is refused where it would see only a part of them."""

import importlib
import sys

import pytest

from executor import InputError
from steps import filter_step, map_step
from tests.support.corpus import packed

# Each has the name that the error must give.
STATEFUL = {
    "seen": "seen = set()\ndef keep(r): return r['text'] not in seen and not seen.add(r['text'])",
    "count": "count = 0\ndef keep(r):\n global count\n count += 1\n return count < 1000",
    "known": "def keep(r, known=[]): return not known.append(1)",
    "inner": "def make():\n inner = {}\n return lambda r: inner.setdefault(r['text'], r) is r\nkeep = make()",
    "Keep.calls": "class Keep:\n calls = 0\n def __call__(self, r):\n  self.calls += 1\n  return True\nkeep = Keep()",
    "Shared.rows": "class Shared:\n rows = []\ndef keep(r): return not Shared.rows.append(r)",
    "rng": "import random\nrng = random.Random(0)\ndef draw(): return rng.random()\nkeep = lambda r: draw() < 0.5",
    "late": "late = None\ndef keep(r):\n global late\n late = late or set()\n return not late.add(r['text'])",
    "rare": "rare = set()\ndef keep(r): return r['text'] != '7' or ('7' not in rare and not rare.add('7'))",
    "totals": "totals = {'n': 0}\ndef keep(r):\n totals['n'] += 1\n return True",
}
STATELESS = [
    "words = None\ndef keep(r):\n global words\n if r['text'] == '7' and words is None: words = {'a'}\n return True",
    "held = {'model': None}\ndef keep(r):\n held['model'] = held['model'] or ['weights']\n return True",
    "held = {}\ndef keep(r): return held.setdefault('model', 'weights')",
    "import functools\n@functools.lru_cache\ndef score(text): return len(text)\nkeep = lambda r: score(r['text'])",
    "import logging\nlog = logging.getLogger('kept')\ndef keep(r): return not log.debug(r)",
    "import functools\nclass Keep:\n @functools.cached_property\n def model(self): return [1]\n"
    " def test(self, r): return self.model\nkeep = Keep().test",
    "import io, tqdm\nbar = tqdm.tqdm(file=io.StringIO())\ndef keep(r): return bar.update() or True",
    "from random import choice\nmodel = []\ndef keep(r):\n model[:] = [1]\n return choice([True, False])",
]


@pytest.fixture
def function_in(tmp_path, monkeypatch):
    (tmp_path / "a.jsonl").write_bytes(packed("a.jsonl", [str(number % 10) for number in range(60)]))
    monkeypatch.setattr("steps.data.curation.passes._WANTED_SHARDS", 2)
    monkeypatch.syspath_prepend(tmp_path)
    name = f"own_{tmp_path.name}"

    def load(source):
        (tmp_path / f"{name}.py").write_text(source)
        return importlib.import_module(name).keep

    yield load
    del sys.modules[name]


@pytest.mark.parametrize("name", STATEFUL)
def test_state_is_refused_unless_it_is_declared(make, function_in, name):
    keep = function_in(STATEFUL[name])
    with pytest.raises(InputError, match=rf"use dedup_step, .* unversioned=\['{name}'\]"):
        make(filter_step("kept", "a.jsonl", keep=keep))
    make(filter_step("declared", "a.jsonl", keep=keep, unversioned=[name]))


@pytest.mark.parametrize("source", STATELESS)
def test_loading_once_and_the_caches_of_libraries_are_no_state(make, function_in, source):
    make(filter_step("kept", "a.jsonl", keep=function_in(source)))


def test_a_map_may_keep_state_only_in_a_single_shard(make, function_in, monkeypatch):
    number = function_in("import itertools\nids = itertools.count()\ndef keep(r): return r | {'id': next(ids)}")
    with pytest.raises(InputError, match="has changed ids"):
        make(map_step("numbered", "a.jsonl", number))
    monkeypatch.setattr("steps.data.curation.passes._LEAST_SHARD_BYTES", 10**6)
    make(map_step("whole", "a.jsonl", number))
