"""An attribute of a pipeline that a request sets by class name, and that steps get as numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lodserve_kernels.signature import Attr
from lodserve_proto.attributes import Attribute, parse_attribute
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.wording import shown, unknown_name

_MOST_DIGITS = 18


@dataclass(frozen=True, slots=True)
class ClassAttr(Attr):
    """Its declared type is string, so that every protocol passes names on. It also takes ints."""

    count: int = 0
    # Several classes may share a name.
    numbers: Mapping[str, Sequence[int]] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, name: str, doc: str, default: Attribute, labels: Sequence[str]) -> "ClassAttr":
        numbers: dict[str, list[int]] = {}
        for number, label in enumerate(labels):
            numbers.setdefault(label, []).append(number)
        is_list = isinstance(default, list)
        doc = doc or ("Classes, by name or number." if is_list else "A class, by name or number.")
        texts = list(map(str, default)) if isinstance(default, list) else str(default)
        attr = cls(name, str, doc, texts, is_list, count=len(labels), numbers=numbers)
        if attr.check(default) != attr.check(texts):
            raise InvalidArgumentError("some names are numbers too, so give the default as names")
        return attr

    @property
    def value_if_absent(self) -> Attribute | None:
        return None if self.default is None else self.check(self.default)

    def check(self, value: Attribute) -> Attribute:
        if not self.is_list:
            first, *others = self._find(value)
            if others:
                raise InvalidArgumentError(
                    f"attribute {self.name}: {shown(value)} names the classes "
                    f"{[first, *others]}; give one number"
                )
            return first
        if isinstance(value, str) and value not in self.numbers:
            value = parse_attribute(self.name, self.type_name, value)
        items = value if isinstance(value, list) else [value]
        return list(dict.fromkeys(number for item in items for number in self._find(item)))

    def _find(self, item: object) -> Sequence[int]:
        if isinstance(item, str):
            if item in self.numbers:
                return self.numbers[item]
            if not item.removeprefix("-").isdecimal() or len(item) > _MOST_DIGITS:
                problem = unknown_name("label", item, self.numbers)
                raise InvalidArgumentError(f"attribute {self.name}: {problem}")
            item = int(item)
        if type(item) is not int or not 0 <= item < self.count:
            raise InvalidArgumentError(
                f"attribute {self.name} holds {shown(item)}, but a class is a name, or a number "
                f"from 0 to {self.count - 1}"
            )
        return [item]
