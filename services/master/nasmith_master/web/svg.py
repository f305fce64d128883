"""Builds SVG that needs no style sheet, so that it looks the same in a page and as a file."""

from xml.etree.ElementTree import Element, SubElement, tostring

from markupsafe import Markup

TEXT_COLOR, MUTED_COLOR, GRID_COLOR = "#1c2430", "#667085", "#e4e7ec"
COLORS = ("#2563eb", "#d97706", "#059669", "#7c3aed", "#db2777", "#0891b2", "#65a30d", "#78716c")
FILL_COLORS = ("#dbeafe", "#fef3c7", "#d1fae5", "#ede9fe", "#fce7f3", "#cffafe", "#ecfccb", "#f2f4f7")
Point = tuple[float, float]


class Svg:
    """An SVG image with the accessible name `label`. Underscores in attribute names become hyphens."""

    def __init__(self, width: float, height: float, label: str) -> None:
        size = {"width": f"{width:.0f}", "height": f"{height:.0f}"}
        size["viewBox"] = f"0 0 {width:.0f} {height:.0f}"
        self._root = Element("svg", size, xmlns="http://www.w3.org/2000/svg", role="img")
        self._root.attrib |= {"aria-label": _sanitize(label), "font-family": "sans-serif", "font-size": "12"}

    def add_element(self, tag: str, parent: Element | None = None, **attributes: object) -> Element:
        """Append an element to `parent`, or to the root element, and return it."""
        formatted = {
            name.replace("_", "-"): f"{value:.1f}" if isinstance(value, float) else str(value)
            for name, value in attributes.items()
        }
        return SubElement(self._root if parent is None else parent, tag, formatted)

    def add_text(self, position: Point, text: str, anchor: str = "middle", **attributes: object) -> None:
        """Add `text`, vertically centered on `position` and horizontally aligned by `anchor`."""
        style = {"text_anchor": anchor, "fill": TEXT_COLOR, **attributes}
        self.add_element("text", None, x=position[0], y=position[1] + 4, **style).text = _sanitize(text)

    def add_box(self, center: Point, size: Point, text: str, color_index: int, **attributes: object) -> None:
        """Add a rounded rectangle of `size` (width, height) that contains `text`."""
        corner = {"x": center[0] - size[0] / 2, "y": center[1] - size[1] / 2}
        style = {"fill": FILL_COLORS[color_index], "stroke": COLORS[color_index], **attributes}
        self.add_element("rect", None, **corner, width=size[0], height=size[1], rx=6, **style)
        self.add_text(center, text)

    def add_path(self, path: str, color: str, width: object = 1.4, **attributes: object) -> None:
        self.add_element("path", None, d=path, fill="none", stroke=color, stroke_width=width, **attributes)

    def to_markup(self) -> Markup:
        return Markup(tostring(self._root, "unicode"))


def _sanitize(text: str) -> str:
    """Replace unprintable characters with spaces. XML cannot contain control characters, even escaped."""
    return "".join(character if character.isprintable() else " " for character in text)
