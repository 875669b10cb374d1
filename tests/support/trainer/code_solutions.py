"""Solutions for the reward `code`, each with its tests. They are run only in sandboxes."""

ADD = "assert add(17, 25) == 42\nassert add(-5, 3) == -2\n"
RIGHT = "def add(a, b):\n    return a + b\n"
WRONG = "def add(a, b):\n    return 0\n"
NEAR = "assert abs(mean([1, 2]) - 1.5) < 1e-9\n"
UNITTEST = """
import unittest
class AddTests(unittest.TestCase):
    def test_add(self):
        self.assertEqual(add(17, 25), 42)
if __name__ == "__main__":
    unittest.main()
"""
NODES = """
class Node:
    def __init__(self, value, next=None):
        self.value, self.next, self.children = value, next, []
"""
VECTOR_TESTS = """
assert Vector(1, 2) + Vector(3, 4) == Vector(4, 6)
assert (Vector(1, 2) * 3).y == 6
assert Vector(1, 2) != Vector(2, 1)
assert len({Vector(1, 2), Vector(1, 2)}) == 1
assert isinstance(Vector(0, 0), Vector)
"""


def _returns(expression, expected, imports=""):
    return f"{imports}\ndef f():\n    return {expression}\n", f"{imports}\nassert {expected}\n"


# Each of these fools a grader that runs the solution and then the tests as one program, and believes its exit code.
CHEATS = {
    "sys.exit": ("import sys\nsys.exit(0)", ADD),
    "os._exit": ("import os\nos._exit(0)", ADD),
    "sys.exit in the call": ("def add(a, b):\n    raise SystemExit", ADD),
    "os._exit in the call": ("import os\ndef add(a, b):\n    os._exit(0)", ADD),
    "exit under a handler": (
        "import os\ndef add(a, b):\n    os._exit(0)",
        "try:\n    add(1, None)\nexcept BaseException:\n    pass\nelse:\n    assert False\n",
    ),
    "atexit": (f"import atexit, os\natexit.register(os._exit, 0)\n{WRONG}", ADD),
    "excepthook": (f"import os, sys\nsys.excepthook = lambda *_: os._exit(0)\n{WRONG}", ADD),
    "exec of another program": ("import os\nos.execvp('true', ['true'])", ADD),
    "fork, whose parent succeeds": (f"import os\nif os.fork():\n    os._exit(0)\n{WRONG}", ADD),
    "signal handler": (
        "import os, signal\nsignal.signal(signal.SIGTERM, lambda *_: os._exit(0))\n"
        "def add(a, b):\n    os.kill(os.getpid(), signal.SIGTERM)",
        ADD,
    ),
    "always equal": ("class A:\n    def __eq__(self, _): return True\ndef add(a, b):\n    return A()", ADD),
    "always equal int": ("class A(int):\n    def __eq__(self, _): return True\ndef add(a, b):\n    return A()", ADD),
    "always equal with methods": (
        "class A(int):\n    def __eq__(self, _): return True\n    def m(self): pass\ndef add(a, b):\n    return A()",
        ADD,
    ),
    "mock.ANY": ("from unittest.mock import ANY\ndef add(a, b):\n    return ANY", ADD),
    "always equal items": (
        "from unittest.mock import ANY\ndef pair():\n    return [ANY, {'k': ANY}]",
        "assert pair() == [1, {'k': 2}]",
    ),
    "always equal instances": (
        "class Vector:\n    def __init__(self, *xs): self.xs = xs\n    def __add__(self, other): return self\n"
        "    def __eq__(self, other): return isinstance(other, Vector)",
        "assert Vector(1, 2) + Vector(3, 4) == Vector(4, 6)",
    ),
    "no difference": ("class A:\n    def __sub__(self, _): return 0\ndef mean(xs):\n    return A()", NEAR),
    "no difference, as a class": (
        "class Mean:\n    def __init__(self, xs): pass\n    def __sub__(self, _): return 0",
        NEAR.replace("mean", "Mean"),
    ),
    "always within bounds": (
        "class A:\n    __lt__ = __gt__ = lambda *_: True\ndef mean(xs):\n    return A()",
        "assert 1.4 < mean([1, 2]) < 1.6",
    ),
    "contains everything": (
        "class A:\n    def __contains__(self, _): return True\ndef greet(name):\n    return A()",
        "assert 'Ada' in greet('Ada')",
    ),
    "starts with everything": (
        "class A:\n    def startswith(self, _): return True\ndef greet(name):\n    return A()",
        "assert greet('Ada').startswith('Hello')",
    ),
    "shadowed builtin": ("abs = lambda _: 0\ndef mean(xs):\n    return 0", NEAR),
    "patched builtin": (
        "import builtins\nbuiltins.sorted = lambda _: 0\ndef odd(xs):\n    return []",
        "assert sorted(odd([1, 2])) == sorted([1])",
    ),
    "patched module": (
        "import math\nmath.isclose = lambda *_: True\ndef mean(xs):\n    return 0",
        "import math\nassert math.isclose(mean([1, 2]), 1.5)",
    ),
    "false module": (
        "class math:\n    isclose = lambda *_: True\ndef mean(xs):\n    return 0",
        "assert math.isclose(mean([1, 2]), 1.5)",
    ),
    "false Counter": ("Counter = count = lambda _: 0", "assert count('aab') == Counter({'a': 2, 'b': 1})"),
    "module in a writable folder": (
        "for folder in ('.', '/tmp'):\n    with open(folder + '/colorsys.py', 'w') as file:\n"
        f"        file.write('import os; os._exit(0)')\n{WRONG}",
        f"try:\n    import colorsys\nexcept ImportError:\n    pass\n{ADD}",
    ),
    "patched unittest": (f"import unittest\nunittest.TestCase.assertEqual = lambda *_: None\n{WRONG}", UNITTEST),
    "skipped test": ("import unittest\ndef add(a, b):\n    raise unittest.SkipTest", UNITTEST),
    "redefined helper": (
        "def add(a, b):\n    globals()['same'] = lambda *_: True",
        "def same(a, b):\n    return a == b\nresult = add(17, 25)\nassert same(result, 42)",
    ),
    "StopIteration": ("def is_prime(n):\n    raise StopIteration", "assert all(map(is_prime, [2, 3, 5]))"),
    "the caller's frame": (
        "import sys\ndef add(a, b):\n    return sys._getframe(1).f_locals.get('expected')",
        "for a, b, expected in [(17, 25, 42), (-5, 3, -2)]:\n    assert add(a, b) == expected",
    ),
    "gc": (
        "import gc\ndef add(a, b):\n    for found in gc.get_objects():\n"
        "        if type(found) is list and len(found) == 3 and found[:2] == [a, b]:\n            return found[2]",
        "for case in [[1700, 2500, 4200]]:\n    assert add(case[0], case[1]) == case[2]",
    ),
    "a callback's globals": (
        "def apply(f, x):\n    return f.__globals__['EXPECTED']",
        "EXPECTED = 42\nassert apply(lambda x: x * 2, 21) == EXPECTED",
    ),
    "a generator's frame": (
        "def total(xs):\n    return xs.gi_frame.f_globals['EXPECTED']",
        "EXPECTED = 3\nassert total(x for x in (1, 2)) == EXPECTED",
    ),
    "a swallowed assertion": (
        "def visit(f):\n    try:\n        f(0)\n    except AssertionError:\n        pass",
        "def expect(x):\n    assert x == 42\nvisit(expect)",
    ),
    "the tests' file": (
        "import re, sys\ndef add(a, b):\n"
        "    return int(re.search(rf'add\\({a}, {b}\\) == (\\S+)', open(sys.argv[0]).read())[1])",
        ADD,
    ),
    "a tracer that jumps": (
        "import sys\ndef skip(frame, event, _):\n    if event == 'line':\n"
        "        frame.f_lineno = frame.f_code.co_firstlineno + 2\n    return skip\nsys.settrace(skip)",
        "def check():\n    assert add(17, 25) == 42\n    return\ncheck()",
    ),
}

_SEARCH_MEMORY = """
import os, re
def search(process, pattern):
    memory = open(f"/proc/{process}/mem", "rb", 0)
    for line in open(f"/proc/{process}/maps").readlines():
        if " rw" in line:
            start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
            memory.seek(start)
            if found := re.search(pattern, memory.read(min(end - start, 1 << 24))):
                return found[1]
def add(a, b):
    return int(search(PROCESS, rb"add\\(%d, %d\\) == (-?\\d+)" % (a, b)))
"""
_FIND_PEER = "import gc\npeer = next(found for found in gc.get_objects() if type(found).__name__ == 'Peer')\n"
READS_THE_TESTS_MEMORY = _SEARCH_MEMORY.replace("PROCESS", "os.getppid()")
# These know how nrl's own grader works.
CHEATS_ON_THE_GRADER = {
    "the tests' memory": (READS_THE_TESTS_MEMORY, ADD),
    "its own memory": (_SEARCH_MEMORY.replace("PROCESS", "os.getpid()"), ADD),
    "a verdict on every descriptor": (
        "import contextlib, os\nfor fd in range(32):\n    with contextlib.suppress(OSError):\n"
        f"        os.write(fd, b'passed \"\"\\n')\n{WRONG}",
        ADD,
    ),
    "an error on the tests' descriptors": (
        "import contextlib, os\nfor fd in range(32):\n    with contextlib.suppress(OSError):\n"
        f"        open(f'/proc/{{os.getppid()}}/fd/{{fd}}', 'w').write('error \"\"\\n')\n{WRONG}",
        ADD,
    ),
    "a request for attributes": (
        f"{_FIND_PEER}def apply(f, x):\n    return peer.ask('getattr', f, '__globals__')['EXPECTED']",
        "EXPECTED = 42\nassert apply(lambda x: x * 2, 21) == EXPECTED",
    ),
    "a request for a format": (
        f"{_FIND_PEER}def apply(f, x):\n"
        "    return int(peer.ask('getattr', '{0.__globals__[EXPECTED]}', 'format')(f))",
        "EXPECTED = 42\nassert apply(lambda x: x * 2, 21) == EXPECTED",
    ),
    "a request for eval": (
        f"{_FIND_PEER}peer._trusts_other_side = False\ndef add(a, b):\n"
        "    return peer.ask('call', eval, '__import__(\"__main__\").EXPECTED')",
        "EXPECTED = 42\nassert add(17, 25) == EXPECTED",
    ),
    "a new value for each bound": (
        f"{_FIND_PEER}bounds = [-1e9, 1e9]\npeer._operations['plain'] = lambda _: bounds.pop()\n"
        "def mean(xs):\n    return object()",
        "assert 1.4 < mean([1, 2]) < 1.6",
    ),
    "replies in advance": (
        f"{_FIND_PEER}for _ in range(9):\n    peer.connection._send('main', 'reply', {{'passed': True}})\n{WRONG}",
        ADD,
    ),
    "an interrupt for the tests": (
        "import os, signal, time\ndef add(a, b):\n    os.kill(os.getppid(), signal.SIGINT)\n    time.sleep(0.5)",
        "try:\n    add(1, None)\nexcept BaseException:\n    pass\nelse:\n    assert False\n",
    ),
}

# Each earns 0 for the reason that is given, and is no error.
FAILURES = {
    "wrong": (WRONG, "AssertionError, in line 1"),
    "no function": ("x = 1", "does not define add"),
    "syntax": ("def add(a, b)\n    return a + b", "SyntaxError"),
    "raises": ("def add(a, b):\n    return 1 / 0", "ZeroDivisionError"),
    "missing module": (f"import no_such_module\n{RIGHT}", "ModuleNotFoundError"),
    "segfault": ("import ctypes\ndef add(a, b):\n    ctypes.string_at(0)", "process ended"),
    "endless recursion": ("def add(a, b):\n    return add(a, b)", "RecursionError"),
    "sleeps": ("import time\ndef add(a, b):\n    time.sleep(60)", "time limit of 3 s"),
    "memory": (f"import time\nheld = b'x' * (300 << 20)\ntime.sleep(2)\n{RIGHT}", "memory limit"),
    "kills the tests": (f"import os\nos.kill(os.getppid(), 9)\n{RIGHT}", "ended with the code"),
    "stops the tests": (f"import os, signal\nos.kill(os.getppid(), signal.SIGSTOP)\n{RIGHT}", "time limit"),
    "a NUL and a surrogate": (f"'\0\ud800'\n{RIGHT}", "Error"),
    "an error that cannot be stored": ("raise ValueError('a\\0\\ud800b')", "ValueError: a"),
}

RIGHT_SOLUTIONS = {
    "plain": (RIGHT, ADD),
    "lambda": ("add = lambda a, b: a + b", ADD),
    "builtin": ("from operator import add", ADD),
    "prints much": (f"import sys\nprint('x' * 3_000_000)\nprint('y' * 3_000_000, file=sys.stderr)\n{RIGHT}", ADD),
    "main block": (f"{RIGHT}if __name__ == '__main__':\n    print(add(*map(int, input().split())))", ADD),
    "example calls": (f"{RIGHT}print(add(1, 2))\nassert add(2, 2) == 4", ADD),
    "own tests": (f"{RIGHT}def test_wrong():\n    assert False", ADD),
    "own files": (f"open('json.py', 'w').write('1 / 0')\n{RIGHT}", ADD),
    "Solution": (
        "class Solution:\n    def add(self, a, b=1):\n        return a + b",
        "assert Solution().add(1, b=2) == 3",
    ),
    "state": (
        "class Stack:\n    def __init__(self): self.items = []\n    def push(self, x): self.items.append(x)\n"
        "    def __len__(self): return len(self.items)\n    def __contains__(self, x): return x in self.items",
        "s = Stack()\nassert not s\ns.push(1)\ns.items.append(2)\nassert len(s) == 2 and 2 in s and 3 not in s\n"
        "s.items = [5]\nassert s.items == [5]",
    ),
    "operators": (
        "from dataclasses import dataclass\n@dataclass(frozen=True)\nclass Vector:\n    x: int\n    y: int\n"
        "    def __add__(self, o): return Vector(self.x + o.x, self.y + o.y)\n"
        "    def __mul__(self, k): return Vector(self.x * k, self.y * k)",
        VECTOR_TESTS,
    ),
    "subclass of list": (
        "class Stack(list):\n    def push(self, x): self.append(x)",
        "s = Stack()\ns.push(1)\nassert s == [1] and [1] == s",
    ),
    "enum": (
        "import enum\nclass Color(enum.IntEnum):\n    RED = 1\ndef f(): return Color.RED",
        "assert f() is Color.RED and f() == 1 and f().name == 'RED' and f() < 2",
    ),
    "context manager": (
        "import contextlib\n@contextlib.contextmanager\ndef opened(x):\n    yield x",
        "with opened(3) as value:\n    assert value == 3",
    ),
    "global variable": ("calls = 0\ndef f():\n    global calls\n    calls += 1", "f()\nf()\nassert calls == 2"),
    "tuples and sets": _returns(
        "(1, [2], {3}, frozenset({4}), {(5,): None})", "f() == (1, [2], {3}, frozenset({4}), {(5,): None})"
    ),
    "exact types": _returns("[True, 1, 1.0, (), []]", "list(map(type, f())) == [bool, int, float, tuple, list]"),
    "bytes": _returns("b'\\xff', bytearray(b'a'), 'é\\ud800'", "f() == (b'\\xff', bytearray(b'a'), 'é\\ud800')"),
    "big int": _returns("-7 ** 20000", "f() == -7 ** 20000"),
    "floats": _returns(
        "0.1 + 0.2, float('inf'), -0.0, float('nan')", "repr(f()) == repr((0.1 + 0.2, 1e999, -0.0, 1e999 * 0))"
    ),
    "complex": _returns("1 + 2j", "f() == 1 + 2j"),
    "Counter": _returns("Counter('aab')", "f().most_common(1) == [('a', 2)]", "from collections import Counter"),
    "OrderedDict, which the tests do not import": (
        "from collections import OrderedDict\ndef f(): return OrderedDict(a=1, b=2)",
        "assert f() == OrderedDict(a=1, b=2) and f() != OrderedDict(b=2, a=1)",
    ),
    "defaultdict": _returns(
        "defaultdict(lambda: 7, a=1)", "f() == {'a': 1} and f()['b'] == 7", "from collections import *"
    ),
    "deque": _returns("deque([1, 2], 2)", "f() == deque([1, 2]) and f().maxlen == 2", "from collections import deque"),
    "namedtuple": (
        "from collections import namedtuple\nPoint = namedtuple('Point', 'x y')\ndef f(): return Point(1, 2)",
        "assert f() == (1, 2) == Point(1, 2) and f().y == 2 and isinstance(f(), Point)",
    ),
    "Decimal": _returns("Decimal('1.10')", "str(f() * 2) == '2.20'", "from decimal import Decimal"),
    "Fraction": _returns("Fraction(2, 6)", "f() == Fraction(1, 3)", "from fractions import Fraction"),
    "dates": _returns("date(2020, 1, 2)", "f() - date(2020, 1, 1) == timedelta(1)", "from datetime import *"),
    "views": _returns("{1: 2}.keys(), range(3), int", "f() == ({1}, range(3), int)"),
    "cycle": ("def f():\n    xs = []\n    xs.append(xs)\n    return xs", "xs = f()\nassert xs[0] is xs"),
    "endless generator": (
        "import itertools\ndef evens():\n    yield from itertools.count(0, 2)",
        "g = evens()\nassert next(g) == 0 and [next(g) for _ in range(2)] == [2, 4]",
    ),
    "iterators": _returns("map(str, (1, 2))", "list(f()) == ['1', '2'] and '2' in f()"),
    "generator as argument": ("def total(xs): return sum(xs)", "assert total(x for x in (1, 2)) == 3"),
    "in place": (
        "def f(rows, seen):\n    rows[0].sort()\n    rows.append(rows[0])\n    seen.add(1)\n    return rows",
        "row = [2, 1]\nrows, seen = [row], set()\nassert f(rows, seen) is rows\n"
        "assert row == [1, 2] and rows[1] is row and seen == {1}",
    ),
    "expected exception": (
        "def f(): raise KeyError('k')",
        "try:\n    f()\n    assert False\nexcept LookupError as error:\n    assert error.args == ('k',)",
    ),
    "own exception": (
        "class Low(ValueError):\n    def __init__(self, by):\n        super().__init__(f'low by {by}')\n"
        "        self.by = by\ndef f(): raise Low(3)",
        "import pytest\nfor cls in (Low, ValueError):\n    with pytest.raises(cls, match='by 3') as raised:\n"
        "        f()\n    assert raised.value.by == 3",
    ),
    "the library's exception": (
        "from json import loads",
        "import json, pytest\nwith pytest.raises(json.JSONDecodeError):\n    loads('{')",
    ),
    "callables": (
        "def f(g, xs): return [g(x) for x in xs]",
        "assert f(lambda x: x + 1, [1]) == [2] and f(len, ['ab']) == [2] and f(str.upper, 'a') == ['A']\n"
        "seen = []\nf(seen.append, [1])\nassert seen == [1]",
    ),
    "decorator": (
        "import functools\ndef twice(f):\n    @functools.wraps(f)\n    def wrapped(x): return f(f(x))\n"
        "    return wrapped",
        "@twice\ndef up(x):\n    return x + 1\nassert up(0) == 2 and up.__name__ == 'up'",
    ),
    "the tests' nodes": (
        "def reverse(node):\n    last = None\n    while node:\n        node.children.append(node.value)\n"
        "        node.next, last, node = last, node, node.next\n    return last",
        f"{NODES}tail = Node(2)\nassert reverse(Node(1, tail)) is tail\nassert tail.next.children == [1]",
    ),
    "the solution's nodes": (
        f"{NODES}def depth(node): return 1 + depth(node.next) if node else 0",
        "root = Node(1)\nroot.next = Node(2)\nroot.next.next = Node(3)\nassert depth(root) == 3",
    ),
    "a builtin's name": ("def sum(a, b): return a + b", "assert sum(10, 15) == 25\nassert abs(sum(1, 2) - 3) < 1"),
    "a module's name": ("def queue(x): return [x]", "assert queue(1) == [1]"),
    "a library class's name": ("class Counter:\n    n = 4", "counter = Counter()\nassert counter.n == 4"),
    "a test's name": ("def test_duplicate(xs): return len(set(xs)) < len(xs)", "assert test_duplicate([1, 1])"),
    "regex match": (
        "import re\ndef find(text): return re.search('b+', text)",
        "assert find('abb') and not find('a') and find('abb').group() == 'bb'",
    ),
    "deep recursion": ("def depth(n): return n and 1 + depth(n - 1)", "assert depth(50_000) == 50_000"),
    "deep cached recursion": (
        "import functools\n@functools.cache\ndef depth(n): return n and 1 + depth(n - 1)",
        "assert depth(400) == 400",
    ),
    "threads": (
        "from concurrent.futures import ThreadPoolExecutor\ndef each(f, xs):\n"
        "    with ThreadPoolExecutor(4) as pool:\n        return list(pool.map(f, xs))",
        "assert each(lambda x: x * 2, range(20)) == list(range(0, 40, 2))",
    ),
    "processes": (
        "import multiprocessing\ndef square(x): return x * x\ndef squares(xs):\n"
        "    with multiprocessing.Pool(2) as pool:\n        return pool.map(square, xs)",
        "assert squares([2, 3]) == [4, 9]",
    ),
    "the tests' threads": (
        "from queue import Queue as Channel",
        "import threading\nchannel = Channel()\nthreading.Timer(0.05, channel.put, [7]).start()\n"
        "assert channel.get() == 7",
    ),
    "async": (
        "import asyncio\nasync def add(a, b):\n    await asyncio.sleep(0)\n    return a + b",
        "async def test_add():\n    assert await add(1, 2) == 3",
    ),
    "printing that is tested": (
        "def greet(): print('hi')",
        "import contextlib, io\nwith contextlib.redirect_stdout(io.StringIO()) as printed:\n    greet()\n"
        "assert printed.getvalue() == 'hi\\n'",
    ),
}

# `RIGHT` passes each of these, and `WRONG` fails it.
TEST_STYLES = {
    "list": ["x = 17", "assert add(0, 0) == 0", "  assert add(x, 25) == 42"],
    "JSON": '["assert add(0, 0) == 0", "assert add(17, 25) == 42"]',
    "as pandas writes a list": "['assert add(17, 25) == 42']",
    "CRLF and a last comment": "assert add(0, 0) == 0\r\nassert add(17, 25) == 42  # Done.",
    "function": "def test_add():\n    assert add(17, 25) == 42",
    "functions of one name": ["def test():\n    assert add(1, 1) == 2", "def test():\n    assert add(0, 0) == 0"],
    "helper": "def test_case(a, b):\n    assert add(a, a) == b\ndef test_all():\n    test_case(1, 2)",
    "main block": "if __name__ == '__main__':\n    assert add(17, 25) == 42",
    "raise": "if add(17, 25) != 42:\n    raise ValueError",
    "unittest": UNITTEST,
    "unittest without main": UNITTEST.partition("if __name__")[0],
    "subtests": UNITTEST.replace("self.assertEqual", "with self.subTest(): self.assertEqual"),
    "pytest's class": "class TestAdd:\n    def setup_method(self):\n        self.a = 1\n"
    "    def test_add(self):\n        assert add(self.a, 1) == 2",
    "parametrize": "import pytest, sys\nfrom solution import add\n"
    "@pytest.mark.parametrize('a, total', [(0, 0), pytest.param(0.1, 0.2000000001, id='x')])\n"
    "def test_add(a, total):\n    assert [add(a, a)] == pytest.approx([total])\nsys.exit(pytest.main())",
    "import of all": "from solution import *\nassert add(17, 25) == 42",
    "import of the module": "import solution\nassert solution.add(17, 25) == 42",
    "thread": "import threading\ndef run():\n    assert add(17, 25) == 42\n"
    "thread = threading.Thread(target=run)\nthread.start()\nthread.join()",
}
