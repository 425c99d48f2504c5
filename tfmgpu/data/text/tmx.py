"""Sentence pairs from a TMX translation memory."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from xml.parsers import expat

from tfmgpu.data.chunks import Chunks, peek, unpacked
from tfmgpu.data.encoding import Decoder, ascii_compatible, checked
from tfmgpu.data.text.lines import MAX_LINE_BYTES, say_once
from tfmgpu.errors import Error

_TMX = re.compile(rb"\s*(<\?.*?\?>\s*|<!--.*?-->\s*|<!.*?>\s*)*+<tmx[\s>]", re.DOTALL)
_DECLARED = re.compile(rb"""\s*<\?xml[^>]*encoding=["']([\w.-]+)""")
_LINE_BREAK = re.compile(r"[ \t]*[\r\n]\s*")
_CODES = ("bpt", "ept", "it", "ph", "ut")  # These hold the formatting of the original document.
_HEAD_BYTES = 1 << 14


def is_tmx(read: Callable[[], Chunks], name: str, encoding: str | None = None) -> bool:
    """Say whether a file begins as TMX does."""
    head = b""
    for chunk in _bytes(read, name, checked(encoding)):
        head += chunk
        if len(head) >= _HEAD_BYTES or head.lstrip()[:1] not in (b"<", b""):
            break
    return bool(_TMX.match(head[:_HEAD_BYTES]))


def read_tmx(
    read: Callable[[], Chunks],
    name: str,
    encoding: str | None = None,
    languages: Sequence[str] | None = None,
    *,
    in_order: bool = False,
) -> Iterator[tuple[str, str]]:
    """Yield a pair for each translation unit, having checked the file to its end.

    Args:
        read: Gives the file's bytes, as often as it is called.
        name: The file's name, for messages.
        encoding: Overrides the one that the file declares, for text that is not Unicode.
        languages: The codes of the source and the target. By default the file must have two,
            and the source is the header's `srclang`, or else the one that comes first.
        in_order: Take the one that comes first even if the header names the other.
    """
    encoding = checked(encoding)
    declared = _DECLARED.match(peek(_bytes(read, name, encoding))[0])
    legacy = declared and not declared[1].lower().startswith(b"utf") and declared[1].decode()
    decoder = Decoder(name, encoding or checked(legacy or None))
    for line, block in _blocks(_bytes(read, name, encoding), name):
        decoder.study(block, line)
    say_once(decoder.conclude())

    def units(parser: _Parser) -> Iterator[list[tuple[str, str]]]:
        for number, (line, block) in enumerate(_blocks(_bytes(read, name, encoding), name)):
            yield from parser.feed(decoder.decode(block if number else block.lstrip(), line))
        yield from parser.feed("", final=True)

    parser = _Parser(name)
    found = Counter(code for unit in units(parser) for code, _ in unit)
    source, target = _choose(list(found), languages, "" if in_order else parser.source, name)
    if not languages:
        say_once(f"Taking {source[0]} as the source and {target[0]} as the target in {name}.")
    for unit in units(_Parser(name)):
        first, second = (next((t for c, t in unit if c in side), "") for side in (source, target))
        yield first, second


def _bytes(read: Callable[[], Chunks], name: str, encoding: str | None) -> Chunks:
    return ascii_compatible(unpacked(read(), name), name, encoding)


def _blocks(chunks: Chunks, name: str) -> Iterator[tuple[int, bytes]]:
    """Cut after tags, which is never within a character: a TMX file can be one long line."""
    line, rest = 1, b""
    for chunk in chunks:
        block, bracket, rest = (rest + chunk).rpartition(b">")
        if len(rest) > MAX_LINE_BYTES:
            raise _too_long(name, line)
        if bracket:
            yield line, block + bracket
            line += block.count(b"\n")
    yield line, rest


def _too_long(name: str, line: int) -> Error:
    return Error(
        f"A segment near line {line} of {name} is longer than {MAX_LINE_BYTES:,} bytes, the "
        "limit. Put one sentence in each segment."
    )


def _choose(
    found: list[str], languages: Sequence[str] | None, header: str, name: str
) -> list[list[str]]:
    """Return the file's codes for the source and for the target: "en" covers "en-gb" too."""

    def covered(language: str) -> list[str]:
        return [code for code in found if f"{code}-".startswith(f"{_code(language)}-")]

    has = f"{name} has the languages {', '.join(islice(found, 30))}"
    if not found:
        raise Error(f"{name} has no translation units. Check the file.")
    if len(found) == 1:
        raise Error(f"{name} has only one language, {found[0]}. Export it with its translations.")
    if not languages:
        primary = list(dict.fromkeys(code.partition("-")[0] for code in found))
        languages = found if len(found) == 2 else primary
        if len(languages) != 2:
            raise Error(f"{has}. Choose two, such as --languages={found[0]},{found[1]}.")
        if _likeness(languages[1], header) > _likeness(languages[0], header):
            languages = languages[::-1]
    source, target = map(covered, languages)
    # With "en" and "en-gb" as the two, the wider one gives way.
    if len(source) > len(target):
        source = [code for code in source if code not in target]
    else:
        target = [code for code in target if code not in source]
    if not (source and target):
        raise Error(f"{has}, not {' and '.join(languages)}. Choose two of them with --languages.")
    return [source, target]


def _likeness(code: str, other: str) -> int:
    other = _code(other)
    return (code == other) + (code.partition("-")[0] == other.partition("-")[0])


def _code(language: str) -> str:
    return language.strip().lower().replace("_", "-")


@dataclass
class _Parser:
    """Turns text into units, each a list of language codes with their segments."""

    name: str
    source: str = ""  # The header's srclang.
    _units: list[list[tuple[str, str]]] = field(default_factory=list)
    _unit: list[tuple[str, str]] = field(default_factory=list)
    _language: str = ""
    _segment: str | None = None
    _open_codes: int = 0

    def __post_init__(self) -> None:
        self._expat = expat.ParserCreate()
        self._expat.buffer_text = True
        self._expat.StartElementHandler = self._start
        self._expat.EndElementHandler = self._end
        self._expat.CharacterDataHandler = self._text
        self._expat.EntityDeclHandler = self._expat.SkippedEntityHandler = self._entity

    def feed(self, text: str, final: bool = False) -> list[list[tuple[str, str]]]:
        try:
            self._expat.Parse(text, final)
        except expat.ExpatError as error:
            raise Error(
                f"{self.name} is not valid XML: {error}. It is cut short or damaged, or has a "
                "bare & or <. Mend it, or export it again."
            ) from error
        units, self._units = self._units, []
        return units

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        if tag == "tuv":
            # Segments without a language pair up by their place.
            place = f"#{len(self._unit) + 1}"
            self._language = _code(attributes.get("xml:lang") or attributes.get("lang") or place)
        elif tag == "seg":
            self._segment = ""
        elif tag in _CODES:
            self._open_codes += 1
        elif tag == "header":
            self.source = attributes.get("srclang", "")

    def _end(self, tag: str) -> None:
        if tag == "seg":
            self._unit.append((self._language, _LINE_BREAK.sub(" ", self._segment or "").strip()))
            self._segment = None
        elif tag == "tu":
            self._units.append(self._unit)
            self._unit = []
        elif tag in _CODES:
            self._open_codes -= 1

    def _text(self, text: str) -> None:
        if self._segment is not None and not self._open_codes:
            self._segment += text
            if len(self._segment) > MAX_LINE_BYTES:
                raise _too_long(self.name, self._expat.CurrentLineNumber)

    def _entity(self, entity: str, *_: object) -> None:
        raise Error(
            f"{self.name} has the entity {entity} in line {self._expat.CurrentLineNumber}, and "
            "TMX allows only XML's five. Write the text itself in its place."
        )
