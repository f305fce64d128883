"""Reads Pascal VOC annotations, which have an XML file for each image."""

from collections import Counter
from collections.abc import Sequence
from xml.etree.ElementTree import Element, ParseError

from defusedxml import ElementTree, EntitiesForbidden

from nasmith.data.files import DataFile, get_natural_sort_key
from nasmith.data.formats.annotations import AnnotatedImage, Annotations, Box
from nasmith.data.formats.image_index import ImageIndex
from nasmith.data.formats.parsing import parse_number, parse_size, polygon_to_box, read_content
from nasmith.data.formats.split_lists import apply_split_lists, find_split_lists

_BOX_TAGS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(files: Sequence[DataFile], index: ImageIndex) -> Annotations:
    """Read the XML files and split lists in `files` for the images in `index`."""
    annotations = Annotations()
    pairs, orphans = index.pair_files([file for file in files if file.suffix == ".xml"])
    annotations.read_pairs(pairs, _read_xml_file)
    annotations.add_repair("Found no image for {}", [file.name for file in orphans], "annotation file")
    directories = {image.parts[:-1] for image in pairs}
    # PNG files in other directories are usually masks.
    images = [image for image in index.images if image.parts[:-1] in directories or image.suffix != ".png"]
    annotations.add_repair("Excluded {} with no annotation file", [f.name for f in images if f not in pairs])
    apply_split_lists(annotations, find_split_lists(files), index)
    _merge_class_names(annotations)
    return annotations


def _read_xml_file(image: DataFile, file: DataFile) -> AnnotatedImage:
    try:
        root = ElementTree.fromstring(read_content(file))
    except EntitiesForbidden as error:
        raise ValueError("it declares XML entities, which are never expanded") from error
    except (ParseError, LookupError) as error:
        raise ValueError(f"it is not valid XML: {error}") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise ValueError(f"its root element is <{root.tag}>, expected <annotation>")
    size = parse_size(root.findtext("size/width"), root.findtext("size/height"))
    return AnnotatedImage(image, list(map(_parse_object, root.iterfind("object"))), file, size)


def _parse_object(element: Element) -> Box:
    """Convert an <object> `element` to a box. A difficult object is treated as a crowd."""
    if not (name := element.findtext("name", "").strip()):
        raise ValueError("an object has no <name>")
    if element.find("bndbox") is not None:
        left, top, right, bottom = (parse_number(element.findtext(f"bndbox/{tag}")) for tag in _BOX_TAGS)
    elif (polygon := element.find("polygon")) is not None:
        coordinates = [parse_number(child.text) for child in polygon.iter() if child.tag[0] in "xy"]
        left, top, right, bottom = polygon_to_box(coordinates)
    else:
        raise ValueError(f"the object {name} has no <bndbox>")
    is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
    return Box(name, (left, top, right, bottom), is_difficult)


def _merge_class_names(annotations: Annotations) -> None:
    """Set the classes of `annotations`, merging names that differ only in case into the most frequent one."""
    counts = Counter(box.class_name for entry in annotations.images for box in entry.boxes)
    canonical = {name.casefold(): name for name, _ in reversed(counts.most_common())}
    for entry in annotations.images:
        entry.boxes[:] = [b._replace(class_name=canonical[b.class_name.casefold()]) for b in entry.boxes]
    annotations.classes = sorted(canonical.values(), key=get_natural_sort_key)
    merged = [f"{name} as {canonical[name.casefold()]}" for name in counts if name not in annotations.classes]
    annotations.add_repair("Merged {} that differed only in letter case", merged, "class name")
