"""The floating-point types in which a run stores its weights and computes."""

from typing import NamedTuple

from infra.errors import InputError, require_choice

_DTYPES = {
    "float32": "float32",
    "bfloat16": "bfloat16",
    "float16": "float16",
    "f32": "float32",
    "bf16": "bfloat16",
    "f16": "float16",
}
_FLOAT8 = ("float8", "f8", "fp8")
_ROLES = {"params": "params", "compute": "compute", "output": "output", "p": "params", "c": "compute", "o": "output"}


class Precision(NamedTuple):
    """The types of the weights, of the computation, of the output layer's matmul, and of the blocks' matmuls.

    Logits, norms, routers and losses are always float32.
    """

    params: str
    compute: str
    output: str
    matmul: str  # This is "float8", or else the same as `compute`.

    @classmethod
    def parse(cls, mp: str) -> "Precision":
        """Parse "params=float32,compute=bfloat16,output=bfloat16", or one type for all three, and "matmul=float8"."""
        given: dict[str, str] = {}
        for part in str(mp).replace(" ", "").split(","):
            role, _, dtype = part.rpartition("=")
            require_choice("a role in mp", role or "params", [*_ROLES, "matmul"])
            if role == "matmul":
                if dtype not in _FLOAT8:
                    raise InputError(f"the type of matmul in mp can only be float8, not {dtype!r}; or leave matmul out")
                given["matmul"] = "float8"
                continue
            if dtype in _FLOAT8:
                raise InputError(f'in mp, only matmul can be FP8, not {part!r}; use "compute=bfloat16,matmul=float8"')
            require_choice("a type in mp", dtype, _DTYPES)
            given |= {_ROLES[role]: _DTYPES[dtype]} if role else dict.fromkeys(_ROLES.values(), _DTYPES[dtype])
        compute = given.get("compute", "float32")
        return cls(given.get("params", "float32"), compute, given.get("output", compute), given.get("matmul", compute))

    def __str__(self) -> str:
        """Spell the precision as a run's path takes it."""
        usual = f"params={self.params},compute={self.compute},output={self.output}"
        return usual if self.matmul == self.compute else f"{usual},matmul={self.matmul}"
