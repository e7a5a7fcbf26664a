"""Rotary embeddings, from the keys of transformers 4 or 5."""

from dataclasses import dataclass, replace

from hf_autosettings._input.fields import Fields


@dataclass(frozen=True)
class Rotary:
    base: float
    share: float  # Of a head that is rotated.
    interleaved: bool
    scaling: str = "default"  # Or linear, llama3 or yarn. Any other text is one that no command states.
    factor: float = 1.0
    original_len: int = 0
    ramp: tuple[float, float] = (0, 0)  # llama3's low and high factors, or YaRN's fast and slow betas.
    mscale: tuple[float, float] = (1, 0)  # YaRN's `mscale` and `mscale_all_dim`.
    truncates: bool = True

    @property
    def scaling_text(self) -> str:
        details = {
            f"by {self.factor:g}": self.factor != 1,
            f"from {self.original_len} tokens, ramped by {self.ramp[0]:g} and {self.ramp[1]:g}": self.original_len,
            f"with mscale {self.mscale[0]:g} and {self.mscale[1]:g}": self.mscale != (1, 0),
            "without truncation": not self.truncates,
        }
        return " ".join([self.scaling, *(text for text, holds in details.items() if holds)])


def read_rotary(config: Fields) -> Rotary:
    older = config.section("rope_scaling")
    keys = config.section("rope_parameters") if config.has("rope_parameters") else older
    base = config.number("rotary_emb_base", "rope_theta", default=10_000)
    share = config.number("rotary_pct", "partial_rotary_factor", default=1)
    plain = Rotary(
        keys.number("rope_theta", default=base),
        keys.number("partial_rotary_factor", default=share),
        config.flag("rotates_neighbours", default=False),
    )
    found = _scaled(plain, keys, keys.text("rope_type", "type", default="default").lower(), config)
    # Text has one position, so the sections of an image's three all turn alike.
    keys.accept("mrope_section", "mrope_interleaved", "original_max_position_embeddings", "finetuned")
    others = [key for key, value in keys.unread().items() if value is not None]
    is_stated = found.scaling in ("default", "linear", "llama3", "yarn")
    return (
        replace(found, scaling=f"{found.scaling} with {', '.join(others)}") if others and is_stated else found
    )


def _scaled(plain: Rotary, keys: Fields, kind: str, config: Fields) -> Rotary:
    if kind in ("default", "mrope"):
        return plain
    if kind not in ("linear", "llama3", "yarn"):
        return replace(plain, scaling=kind)
    scaled = replace(plain, scaling=kind, factor=keys.number("factor"))
    if kind == "linear":
        return scaled
    whole = config.integer("original_max_position_embeddings", "max_position_embeddings", default=0, least=0)
    scaled = replace(
        scaled, original_len=keys.integer("original_max_position_embeddings", default=whole or None)
    )
    if kind == "llama3":
        return replace(scaled, ramp=(keys.number("low_freq_factor"), keys.number("high_freq_factor")))
    mscale, all_dim = (keys.number(name, default=0, zero_ok=True) for name in ("mscale", "mscale_all_dim"))
    return replace(
        scaled,
        scaling="yarn with mscale_all_dim alone" if all_dim and not mscale else kind,
        ramp=(keys.number("beta_fast", default=32), keys.number("beta_slow", default=1)),
        mscale=(mscale, all_dim) if all_dim else (1, 0),
        truncates=keys.flag("truncate", default=True),
    )
