"""By kind, a cell that defines `moved`, and an expression that shows how `moved` behaves."""

DEFINITIONS = {
    "lazy import": (
        """
        lazy import xml.dom.minidom
        lazy import xml.sax.saxutils
        lazy import not_installed
        lazy from fractions import Fraction
        def moved(fail=False):
            if fail: not_installed.call()
            return Fraction(1, 2), xml.dom.minidom.Node.TEXT_NODE, xml.sax.saxutils.escape("<")
        """,
        "moved()",
    ),
    "undefined annotation": (
        "def moved[T](x: Tensor, y: list[T], z: list[Tensor]) -> int: pass",
        "annotationlib.get_annotations(moved, format=annotationlib.Format.STRING), "
        "str(moved.__type_params__)",
    ),
    "class annotations": (
        """
        import abc, functools, typing
        class Plain(abc.ABC):
            lr: float = 0.1
            @functools.cache
            def scale(self, x: int): return 2 * x
        class Batch(typing.TypedDict): size: int
        class Point(typing.NamedTuple): x: int = 1
        moved = Plain, Batch, Point
        """,
        "[typing.get_type_hints(x) for x in (*moved, moved[0].scale)], "
        "moved[0]().scale(2), moved[2]().x",
    ),
    "dataclass": (
        """
        import dataclasses
        @dataclasses.dataclass(slots=True)
        class Stage:
            then: Stage | None = None
            sizes: list[int] = dataclasses.field(default_factory=list)
        moved = Stage(Stage())
        """,
        "repr(moved), dataclasses.asdict(type(moved)(moved)), "
        "list(inspect.signature(type(moved)).parameters)",
    ),
    "type aliases": (
        """
        import typing
        type Tree[T] = T | list[Tree[T]]
        type Undefined = Tensor
        type Call[**P, *Ts] = typing.Callable[P, tuple[*Ts]]
        moved = Tree, Call, typing.NewType("Id", int), typing.TypeAliasType("Size", int), Undefined
        """,
        "repr(moved), [str(x.__value__) for x in moved[:2]], "
        "moved[0].__value__.__args__[0] in moved[0].__type_params__",
    ),
    "sentinels and frozendict": (
        """
        MISSING, UNSET = sentinel("MISSING", repr="<missing>"), object()
        OPTIONS = frozendict(value=MISSING)
        def moved(a=MISSING, b=UNSET):
            return a is MISSING is OPTIONS["value"], b is UNSET, repr(OPTIONS)
        """,
        "moved()",
    ),
    "wrappers": (
        """
        import contextlib, functools
        @functools.lru_cache(7)
        def fibonacci(n): return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
        @functools.singledispatch
        def describe(x): return "other"
        @describe.register
        def _(x: int): return "int"
        @contextlib.contextmanager
        def enter(): yield 3
        moved = functools.partial(fibonacci, 10), describe, enter
        """,
        "moved[0](), moved[0].func.cache_info().maxsize, moved[1](1), moved[1](''), "
        "moved[2]().__enter__()",
    ),
    "enums and generics": (
        """
        import enum, typing
        class Mode(enum.Flag):
            TRAIN, TEST = 1, 2
            def describe(self): return self.name
        class Sized(typing.Protocol):
            size: int
        class Box[T: int = int]:
            __slots__ = ("__value",)
            def __init__(self, value: T): self.__value = value
            @property
            def value(self): return self.__value
        moved = Mode.TRAIN, Box[int](3), Sized
        """,
        "moved[0].describe(), (~moved[0]).value, moved[1].value, "
        "typing.get_protocol_members(moved[2]), type(moved[1]).__type_params__[0].__bound__",
    ),
    "enum members": (
        """
        import enum
        class Size(enum.Enum):
            SMALL, LARGE = (1, 2), (3, 4)
            DEFAULT = SMALL
            def __init__(self, width, depth): self.area = width * depth
        class Access(enum.Flag):
            NONE, READ, WRITE, ALL = 0, 1, 2, 3
        moved = Size, Access
        """,
        "moved[0].LARGE.area, moved[0]['DEFAULT'].area, repr(moved[1](3)), "
        "[list(x.__members__) for x in moved]",
    ),
    "shared closure": (
        """
        def create_counter(count=0):
            def increment(): nonlocal count; count += 1
            return increment, lambda: count
        moved = create_counter()
        """,
        "moved[0](), moved[1]()",
    ),
}
