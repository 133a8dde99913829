"""Find the images that a model was trained on, and make sure that they still are those."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from dnnlib import EasyDict, UserError
from dnnlib.paths import user_path
from dnnlib.sizes import size_of
from training.dataset import ImageFolderDataset
from training.settings import training_set
from training.settings.config import Config


class TrainingSet:
    """A snapshot has their hash, and its run folder their path. An NVIDIA pickle has only a path."""

    def __init__(self, networks: EasyDict) -> None:
        G, record = networks.G_ema, networks.training_set_kwargs or {}
        self.c_dim, self.hash, self.path = G.c_dim, networks.training_set_hash, record.get("path")
        self.run_dir: Path | None = None
        with suppress(UserError):
            experiment = Config.read(networks.path.parent).experiment
            if experiment.training_set_hash == self.hash:
                self.run_dir, record = networks.path.parent, experiment.training_set_kwargs
                self.path = training_set.locate(networks.path.parent, record["path"])
        self.value_range = None if record.get("value_range") == "full" else record.get("value_range")
        self._whole: dict[str, Any] = {
            "resolution": size_of(G).resolution,
            "use_labels": G.c_dim > 0,
            "num_channels": G.img_channels,
            "value_range": record.get("value_range"),
            "unfiltered": bool(record.get("unfiltered")),
        }
        self._subset: dict[str, Any] = {
            "max_size": record.get("max_size"),
            "random_seed": record.get("random_seed") or 0,
            "held_out": record.get("held_out"),
        }
        self._mirrored = bool(record.get("xflip"))

    def open(self) -> ImageFolderDataset:
        """All of them, not mirrored."""
        advice = "name a set with --data"
        if self.c_dim:
            advice += f" that has {self.c_dim} classes or label values"
        if self.path is None:
            raise UserError(
                f"outside its run folder, a model does not say where its training set is; {advice}"
            )
        if not Path(self.path).exists():
            raise UserError(f"the training set {self.path} is not here; {advice}")
        try:
            return self._open_unchanged(self.path)
        except training_set.Changed as error:
            raise UserError(
                f"the training set has changed ({error}); to score against it as it is, give --data"
            ) from error

    def open_if_at(self, path: str) -> ImageFolderDataset | None:
        """A set that is the training set, or lies in its place, is prepared as it was for training."""
        if self.hash:
            with suppress(UserError):
                return self._open_unchanged(path)
        if self.path and user_path(path).resolve() == Path(self.path).resolve():
            if self.hash:  # It has changed, so the same seed would pick another subset.
                self._subset.update(max_size=None, held_out=None)
            return ImageFolderDataset(path, **self._whole)
        return None

    def subset_of(self, whole: ImageFolderDataset) -> ImageFolderDataset | None:
        """Those that `--subset` and `--holdout` left, if not all."""
        size = self._subset["max_size"]
        return (
            ImageFolderDataset(whole.path, **self._whole, **self._subset)
            if (size and size < len(whole)) or self._subset["held_out"]
            else None
        )

    def _open_unchanged(self, path: str) -> ImageFolderDataset:
        if self.hash:
            kwargs: dict[str, Any] = {"path": path, "xflip": self._mirrored} | self._whole | self._subset
            dataset, kwargs = training_set.reopen(kwargs, self.hash, self.run_dir, whole=True)
            self._whole["unfiltered"] = kwargs["unfiltered"]
            return dataset.whole()
        return ImageFolderDataset(path, **self._whole)
