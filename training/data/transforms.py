"""Cropping and resizing. Each gives the pixels that NVIDIA's dataset tool does, on which scores depend."""

from PIL import Image

from dnnlib.sizes import Size

FILTERS = {"lanczos": Image.Resampling.LANCZOS, "box": Image.Resampling.BOX}


def stretch(image: Image.Image, size: Size, resize_filter: str = "lanczos") -> Image.Image:
    return image if image.size == size else image.resize(size, FILTERS[resize_filter])


def center_crop(image: Image.Image, size: Size, resize_filter: str = "lanczos") -> Image.Image:
    return stretch(_middle(image, *largest_part(Size(*image.size), size)), size, resize_filter)


def largest_part(whole: Size, like: Size) -> Size:
    """The largest size of the shape of `like` that fits in `whole`."""
    scale = min(whole.width / like.width, whole.height / like.height)
    return Size(*(max(round(scale * side), 1) for side in like))


def center_crop_wide(image: Image.Image, size: Size, resize_filter: str = "lanczos") -> Image.Image | None:
    """The LSUN Car recipe: a wide picture between black bars, or None if the image is too small."""
    width, height = size
    # The recipe counts these rows at the output's scale, but cuts them from the unscaled image.
    rows = round(width * image.height / image.width)
    if image.width < width or rows < height:
        return None
    square = Image.new(image.mode, (width, width))
    square.paste(stretch(_middle(image, image.width, rows), size, resize_filter), (0, (width - height) // 2))
    return square


def _middle(image: Image.Image, width: int, height: int) -> Image.Image:
    if image.size == (width, height):
        return image
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


TRANSFORMS = {None: stretch, "center-crop": center_crop, "center-crop-wide": center_crop_wide}
