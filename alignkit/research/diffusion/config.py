"""`diffusion.json`, which lies beside a diffusion model's weights and says how to run them."""

from pathlib import Path

from alignkit.core.errors import UserError
from alignkit.core.files import read_versioned, write_json
from alignkit.methods import METHODS
from alignkit.models.locate import DESIGN, ModelSource
from alignkit.research.diffusion.denoiser import DiffusionConfig
from alignkit.research.diffusion.methods.base import DiffusionMethod

FORMAT_VERSION = 1


def write_design(design: DiffusionConfig, folder: Path) -> None:
    assert isinstance(design.process, DiffusionMethod)
    record = {"method": design.name, "options": design.process.model_dump(mode="json"), "length": design.length}
    record |= {"shift": design.shift, "mask_token": design.mask_token}
    write_json(folder / DESIGN, {"format_version": FORMAT_VERSION, **record})


def read_design(files: ModelSource) -> DiffusionConfig | None:
    if files.design is None:
        return None
    record = read_versioned(files.design, FORMAT_VERSION)
    try:
        process = METHODS[record["method"]].parse(record["options"], "options")
        assert isinstance(process, DiffusionMethod)
        return DiffusionConfig(
            record["method"], process, int(record["length"]), bool(record["shift"]), record["mask_token"]
        )
    except (KeyError, TypeError, ValueError, AssertionError, UserError) as error:
        raise UserError(f"{files.design} is damaged ({error}). Fetch it again.") from None
