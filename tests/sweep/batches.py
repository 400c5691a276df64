"""Guesses at a model's inputs, from the names of its arguments. Each batch has three rows."""

import inspect

import torch

# The recorder reads a layer on 4, 6 and 7 tokens. A plan that kept one of those lengths by mistake
# would still be right on them, so these are others.
_LENGTH, _TARGET_LENGTH = 14, 9
_LONG = 600
_ROWS = 3
_TEXT = {"input_ids", "attention_mask", "decoder_input_ids"}


def _mask(length, padding):
    real_tokens = torch.tensor([[7], [5], [4]]) * length // 7
    mask = (torch.arange(length) < real_tokens).long()
    return mask.flip(1) if padding == "left" else mask


def _words(length):
    """None of them is a special token of a shrunk config."""
    return torch.randint(4, 24, (_ROWS, length))


class _Guesser:
    def __init__(self, model, padding):
        self.config, self.padding = model.config, padding
        self.main_input = model.main_input_name
        self.arguments = inspect.signature(model.forward).parameters
        self.vision = (
            getattr(self.config, "vision_config", None)
            or getattr(self.config, "backbone_config", None)
            or self.config
        )
        has_decoder = "decoder_input_ids" in self.arguments
        self.target = {"decoder_input_ids": _words(_TARGET_LENGTH)} if has_decoder else {}

    def pixels(self):
        size = getattr(self.vision, "image_size", None) or 64
        sides = (size, size) if isinstance(size, int) else size[-2:]
        return torch.randn(_ROWS, getattr(self.vision, "num_channels", 3), *sides)

    def text(self, image_token=None, tokens_per_image=0):
        length = _LENGTH + 2 * tokens_per_image
        mask, ids = _mask(length, self.padding), _words(length)
        # The classifier of an encoder-decoder model reads the end token.
        last_token = (self.target and getattr(self.config, "eos_token_id", None)) or 5
        for row, is_real in zip(ids, mask, strict=True):
            positions = is_real.nonzero()[:, 0]
            row[positions[1 : 1 + tokens_per_image]] = image_token or 0
            row[positions[-1]] = last_token
        pad_token = getattr(self.config.get_text_config(), "pad_token_id", None) or 0
        batch = {"input_ids": ids.masked_fill(mask == 0, pad_token), "attention_mask": mask}
        for name in ("mm_token_type_ids", "token_type_ids"):
            if tokens_per_image and name in self.arguments:
                batch[name] = (ids == image_token).long() * mask
        return batch

    def image_layouts(self):
        if "image_grid_thw" in self.arguments:  # the patches of all images lie in one list
            side, frames = self.vision.patch_size, getattr(self.vision, "temporal_patch_size", 1)
            patches = torch.randn(_ROWS * 4 * 4, 3 * frames * side * side)
            grid = torch.tensor([[1, 4, 4]] * _ROWS)
            merges = {"image_merge_sizes": torch.full((_ROWS,), 2)}
            merges = merges if merges.keys() <= self.arguments.keys() else {}
            yield {"pixel_values": patches, "image_grid_thw": grid} | merges
            yield {"pixel_values": patches.view(-1, 3, side, side), "image_grid_thw": grid}
            return
        side = getattr(self.vision, "patch_size", None)
        if side and "image_position_ids" in self.arguments:  # each patch has a column and a row
            places = torch.cartesian_prod(*[torch.arange(4)] * 2).flip(1).repeat(_ROWS, 1, 1)
            yield {"pixel_values": torch.rand(_ROWS, 16, 3 * side**2), "image_position_ids": places}
        pixels = self.pixels()
        yield {"pixel_values": pixels}
        tiles = torch.stack([pixels, pixels.flip(2)], dim=1)
        if "image_sizes" in self.arguments:
            sizes = {"image_sizes": torch.tensor([pixels.shape[2:]] * _ROWS)}
            yield from ({"pixel_values": x} | sizes for x in (pixels, tiles))
        if "aspect_ratio_ids" in self.arguments:
            ratios = {"aspect_ratio_ids": torch.ones(_ROWS, 1, dtype=torch.int64)}
            ratios["aspect_ratio_mask"] = torch.ones(_ROWS, 1, 4, dtype=torch.int64)
            yield {"pixel_values": tiles.repeat(1, 2, 1, 1, 1)[:, None]} | ratios
        yield {"pixel_values": pixels[:, None]}

    def text_with_images(self):
        token = getattr(self.config, "image_token_id", None)
        # An image has 16 patches. Models pool them, add or drop a class token, or add a tile.
        counts = (4, 16, 1, 15, 17, 5, 36) if token else (0,)
        for images in self.image_layouts():
            for count in counts:
                yield self.text(token, count) | images | self.target

    def waveforms(self):
        mask = _mask(6000, self.padding)
        yield {"input_values": torch.randn(mask.shape), "attention_mask": mask} | self.target
        # Some models take a spectrogram under this name.
        frames = getattr(self.config, "max_length", 64)
        yield {"input_values": torch.randn(_ROWS, frames, getattr(self.config, "num_mel_bins", 80))}

    def spectrograms(self):
        mask = _mask(64, self.padding)
        for bins in (80, 128, 160):
            features = torch.randn(_ROWS, 64, bins)
            yield {"input_features": features, "attention_mask": mask} | self.target
            yield {"input_features": features.mT.contiguous()} | self.target

    def images_or_videos(self):
        pixels = self.pixels()
        yield {"pixel_values": pixels} | self.target
        frames = [pixels] * getattr(self.config, "num_frames", 2)
        yield {"pixel_values": torch.stack(frames, 1)} | self.target

    def guesses(self):
        if "input_ids" in self.arguments and "pixel_values" in self.arguments:
            yield from self.text_with_images()
        if "input_values" in self.arguments:
            yield from self.waveforms()
        if "input_features" in self.arguments and self.main_input != "input_ids":
            yield from self.spectrograms()
        if "input_ids" in self.arguments:
            yield self.text() | self.target
            # T5's classifier needs as many tokens in the decoder as in the encoder.
            text = self.text()
            yield text | dict.fromkeys(self.target, text["input_ids"])
            yield self.text()
        if "pixel_values" in self.arguments:
            yield from self.images_or_videos()


def guesses(model):
    """Pairs of a right-padded and a left-padded batch. Those that reach most code come first."""
    torch.manual_seed(1)
    return zip(_Guesser(model, "right").guesses(), _Guesser(model, "left").guesses(), strict=True)


def first_rows(batch, count):
    # A list of patches has several entries for each row.
    return {name: x[: len(x) // _ROWS * count] for name, x in batch.items()}


def columns(batch, chosen):
    """Cuts plain text by a slice. Other inputs have lengths that the config fixes, and stay."""
    if not batch.keys() <= _TEXT:
        return batch
    return {name: x[:, chosen].contiguous() for name, x in batch.items()}


def lengthened(batch, config):
    """One row of plain text, as long as the model allows up to a limit, or else None.

    A layer that works on chunks of tokens may look like any other while there is only one.
    """
    if not batch.keys() <= _TEXT:
        return None
    length = min((getattr(config, "max_position_embeddings", 0) or _LONG) - 4, _LONG)
    columns = torch.linspace(0, 1, length if length > 0 else _LONG)
    return {name: x[:1, (columns * (x.shape[1] - 1)).long()] for name, x in batch.items()}
