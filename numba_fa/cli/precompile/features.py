"""The sets of features that `--features` names."""

from ...spec.tensors import FLOATS, SCALES

NO_FEATURES = "none"
FLOAT_ARRAYS = "bias", "alibi", "sinks", "rotary", *SCALES, "out"
_MASKS = "causal", "window", "left_window", "key_range", "mask", "tree_mask"
_TYPES = "tf32", "fp8_kv", "scaled", "latent"
NAMES = *_MASKS, "softcap", "dropout", "batch_invariant", *_TYPES, *FLOAT_ARRAYS


class FeatureSet(frozenset[str]):
    """The features that one call uses, each as "name", or as "name:dtype" for an unusual dtype."""

    @classmethod
    def parse(cls, text: str, causal: bool = False) -> "FeatureSet":
        """Parse a set such as "window,sinks:float32"."""
        words = [] if text == NO_FEATURES else text.split(",")
        for word in words:
            _check_feature(word)
        features = cls(words + ["causal"] * causal)
        if len(features.dtypes) < len(features):
            raise ValueError(
                f"--features has {text!r}, with two dtypes for one array; use two sets"
            )
        if {"window", "left_window"} <= features.dtypes.keys():
            raise ValueError(f"--features has {text!r}, but a call has one window; use two sets")
        return features

    @property
    def dtypes(self) -> dict[str, str]:
        """The dtype of each feature by its name, or "" where none was given."""
        return {name: dtype for name, _, dtype in (word.partition(":") for word in self)}

    def __str__(self) -> str:
        return ",".join(sorted(self)) or NO_FEATURES


def _check_feature(word: str) -> None:
    name, colon, dtype = word.partition(":")
    if name not in NAMES:
        raise ValueError(
            f"--features has {name!r}; use {NO_FEATURES} alone, or join with commas any of "
            f"{', '.join(NAMES)}"
        )
    if colon and not (name in FLOAT_ARRAYS and dtype in FLOATS):
        raise ValueError(
            f"--features has {word!r}; only {', '.join(FLOAT_ARRAYS)} take a dtype, "
            f"which is one of {', '.join(FLOATS)}"
        )
