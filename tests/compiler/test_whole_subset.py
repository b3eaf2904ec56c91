"""Exceptions, patterns, globals, masks and the less common functions compile, and do what Python does."""

import re
import shutil
from pathlib import Path

import pytest
from agreement import STEPS, assert_agree, controller

from reflectrl.compiler.lowering.expressions import LIBRARY
from reflectrl.compiler.lowering.functions import CONSTANTS, FUNCTIONS
from reflectrl.compiler.lowering.type_tests import CLASSES
from reflectrl.programs.runtime.library import MODULES

needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")

STATEMENTS = [
    controller("""
        try:
            pid = memory["pid"]
        except KeyError:
            pid = memory["pid"] = {"sum": 0.0}
        terms = {"rate": 1.0}
        try:
            terms["rate"] += obs[0] - memory.get("last")
        except TypeError:
            terms["rate"] = 0.0
        pid["sum"] += terms["rate"]
        try:
            rate = obs[0] - memory["last"]
        except KeyError:
            rate = 0.0
        else:
            rate *= 2
        finally:
            memory["last"] = obs[0]
        try:
            return [math.sqrt(obs[1]) / int(obs[2]), memory["pid"]["sum"]]
        except ZeroDivisionError:
            return [-1, rate]
        except (TypeError, ValueError) as error:
            return [-2, rate]
    """),
    controller("""
        def kind(f):
            try:
                f()
            except ZeroDivisionError:
                return 1
            except OverflowError:
                return 2
            except LookupError:
                return 3
            except ValueError:
                return 4
            except Exception:
                return 5
            return 0
        x, n, maybe = float(obs[0]), int(2 * obs[1]), obs[2] if obs[2] > 0 else None
        first = kind(lambda: abs(x) ** -900.0) + 6 * kind(lambda: math.pow(x, 300 * n - 1.5))
        first += 36 * kind(lambda: math.exp(500 * x) + math.log(x)) + 216 * kind(lambda: int(obs[3] / n * obs[0]))
        second = kind(lambda: obs[2 * n] + {1: 0, 0: 1}[n]) + 6 * kind(lambda: max([v for v in obs if v > 1]))
        return [first, second + 36 * kind(lambda: maybe + 1) + 216 * kind(lambda: [1, 2].index(n) / obs[0])]
    """),
    controller("""
        def tally(values):
            total = 0.0
            for i in range(4):
                try:
                    if values[i] > 2:
                        return total
                    if values[i] < -1.5:
                        break
                    if abs(values[i]) < 0.3:
                        continue
                    for j in range(3):
                        total += 1
                        if values[j] < -1:
                            raise RuntimeError(f"low: {values[j]:.1f}")
                    total += math.log(values[i])
                except RuntimeError:
                    total *= 2
                finally:
                    memory["passes"] = memory.get("passes", 0) + 1
            else:
                total += 100
            return total
        try:
            try:
                assert obs[3] < 1
                return [tally(obs), memory["passes"]]
            except Exception as error:
                memory["faults"] = memory.get("faults", 0) + 1
                raise error
            finally:
                memory["passes"] = memory.get("passes", 0) + 100
        except AssertionError:
            return [-1, memory["faults"]]
        except:
            return [-2, memory["passes"]]
    """),
    controller("""
        match memory.get("mode"), obs[0] > 0, bool(obs[1] > 0):
            case None, _, _:
                memory["mode"], u = "idle", 0.5
            case "idle" | "stop", 1, True:
                memory["mode"], u = "run", 1.0
            case "run" as mode, *rest if obs[2] < 0:
                memory["mode"], u = "stop", 2.0 + rest[1] + (mode in {"run", "idle"})
            case _, True, _:
                u = 99.0
            case _:
                u = -1.0
        match int(obs[3]):
            case 0:
                return [u, 0]
            case other:
                return [u, (other & 6) + (other | 1) * 8 + (other ^ 3) * 64 + (~other << 9) + (other >> 1)]
    """),
    controller(
        """
        global total, last
        total += obs[0]
        rate, last = 0 if last is None else obs[0] - last, obs[0]
        line.append(rate)
        log.append(total)
        for loop, error in zip(LOOPS, obs):
            loop["sum"] -= error
        x[:] = 0.5 * x + obs[:2]
        return [total + bump() + total + sum(line) + log[-1], pi(LEFT, obs[1]) + pi(LOOPS[1], x[0]) + (not memory)]
        """,
        """total, last = 0, None
line, log, x = deque([1.0], maxlen=3), [], np.zeros(2)
LEFT, LOOPS = {"sum": 0.0}, [{"sum": 1.0}, {"sum": 2.0}]
def pi(state, error):
    state["sum"] += error
    return state["sum"]
def bump():
    global total
    total += 1
    return total
def reset():
    global total
    total = 5.0""",
    ),
    controller(
        """
        count = 1
        def twice(was, *more, by=1):
            nonlocal count
            count += by
            return was + count + sum(more)
        return [twice(count) + twice(count, 1, 2, by=3), fast(obs[0]) + slow(obs[0]) + shift[0]]
        """,
        """shift = [0.0]
def make(gain):
    level, past = 0.0, [0.0, 0.0]
    def step(value):
        nonlocal level
        past.append(value)
        level += gain * (past.pop(0) - level)
        return level
    return step
fast, slow = make(0.9), make(0.1)
def reset():
    shift[0] = 2.0""",
    ),
    controller("""
        x, y, low = obs.copy(), np.arange(0, 1, 0.3), obs < 0
        x[x > 1] = 1
        x[low] += 0.5
        y[~low] = x[~low]
        y[low & (obs > -1)] *= x[low & (obs > -1)]
        M = np.outer(x, y)
        M[M < 0] = 0
        M[low] = y
        high = obs[obs > 1]
        with np.errstate(all="ignore"):
            middle = np.nan_to_num(high.mean() + np.median(high), nan=7.0) + high.prod() + high.sum()
        peak = high.max() if high.size else max(high, default=-1)
        return [M.sum() + M[low].sum() + middle + peak + len(high), y @ x + np.where(low)[0].sum()]
    """),
    controller("""
        def level(value):
            return value if isinstance(value, (int, float)) else value[0] if hasattr(value, "__len__") else -1
        line, spare = memory.setdefault("line", deque([1.0, 2.0, 3.0])), 0
        line.rotate(int(obs[0]))
        copy = deque(line)
        del copy[0], spare
        rest = [*copy, 9.0]
        rest.remove(9.0)
        gain = next((gain for limit, gain in ((-1, 1.0), (1, 2.0)) if obs[1] < limit), 3.0)
        known = isinstance(memory.get("last"), float) + 2 * isinstance(obs, np.ndarray) + 4 * np.isscalar(obs[0])
        memory["last"] = obs[0]
        return [level(obs) + level(2) + level(None) + known, gain * rest[0] + sum(filter(lambda v: v > 0, obs))]
    """),
]
CALLS = [
    "math.dist(obs[:2], (1, 2)) + math.hypot(*obs) + math.prod(obs) + math.modf(obs[0])[0], math.isclose(obs[0], 0.5)",
    "mean(obs) + fmean(obs) + median(obs) + stdev(obs) + pstdev(obs), max(a * b for a, b in product(obs, (1, -2)))",
    "np.size(M) + np.ndim(M) + np.shape(M)[1] + np.empty(2)[0] + np.empty_like(M)[0, 0], np.full_like(M, 2)[1, 1]",
    "np.block([[M, obs[:2, None]], [np.atleast_2d(obs[:3])]])[2] @ obs[1:], np.expand_dims(obs, 1)[2, 0]",
    "np.delete(obs, -2) @ np.insert(obs, 1, 5)[:3], np.tile(obs[:2], 2) @ np.repeat(obs[2:], 2) + np.take(obs, 1)",
    "np.tril(M).sum() + 2 * np.triu(M, 1).sum(), np.allclose(obs[:2], 0) + 2 * np.array_equal(obs[:2], [0, 0])",
    "np.fmax(gaps, 0) @ np.fmin(1, gaps) + np.heaviside(obs, 0.5) @ np.sinc(obs), np.logical_xor(obs[0] > 0, obs[1])",
    "np.select([obs > 1, obs > 0], [obs, 2 * obs], -1).sum(), np.flatnonzero(obs).sum() + len(obs.nonzero()[0])",
    "np.argsort(obs, kind='stable') @ [1, 4, 16, 64], np.searchsorted([0, 1], obs).sum() + np.digitize(obs[1], [0, 1])",
    "np.nanmax(gaps) + np.nanmin(gaps) + np.nansum(gaps) + np.nanmean(gaps), np.average(obs, weights=[1, 2, 3, 4])",
    "np.quantile(obs, 0.3) + np.percentile(obs, 90) + np.cumprod(obs)[2], np.gradient(obs, 0.5) @ np.unwrap(3 * obs)",
    "np.convolve(obs, [1, 2], 'same') @ obs + np.convolve(obs, obs[:3])[4], np.convolve([1, 3], obs, 'valid')[2]",
    "np.inner(np.cross(obs[:3], obs[1:]), [1, 2, 3]), np.linalg.det(np.outer(obs, obs[::-1]) + np.diag(obs))",
    "np.linalg.matrix_power(M, 3)[0, 1], np.linalg.cholesky(M @ M.T + np.eye(2))[1].sum() + np.finfo(float).eps * 1e15",
    "*np.linalg.pinv(np.array([obs[:3], obs[1:] * (obs[0] > 0)]))[1] + np.polyfit(range(4), obs, 2)[:2],",
    "*np.linalg.lstsq(np.column_stack([obs, np.ones(4)]), obs**2, rcond=None)[0],",
]
IMPORTS = "from itertools import product\nfrom statistics import fmean, mean, median, pstdev, stdev"
FUNCTION_CALLS = [
    controller(f"M, gaps = obs.reshape(2, 2), np.where(obs == obs.max(), np.nan, obs)\nreturn [{each}]", IMPORTS)
    for each in CALLS
]


@needs_gcc
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Mean of empty slice")
def test_statements_and_functions_agree(tmp_path):
    assert (assert_agree([*STATEMENTS, *FUNCTION_CALLS], tmp_path) == STEPS).all()


def test_every_function_of_the_library_is_compared():
    assert not [name for name in LIBRARY if f"{name.rpartition('.')[2]}(" not in "".join(CALLS + STATEMENTS)]


@needs_gcc
@pytest.mark.slow
def test_what_no_handler_catches_fails_on_the_same_step(tmp_path):
    bodies = [
        "except KeyError:\n    return [0, 0]",
        "except ArithmeticError:\n    raise",
        "finally:\n    memory[0] = 1",
    ]
    sources = [controller(f"try:\n    return [1 / float(obs[0]), 0]\n{each}") for each in bodies]
    assert assert_agree(sources, tmp_path).tolist() == [11] * 3


def test_the_guide_lists_exactly_the_functions_that_do_not_compile():
    guide = (Path(__file__).parents[2] / "docs" / "programs.md").read_text("utf-8")
    compiled = {*FUNCTIONS, *LIBRARY, *CLASSES, "numpy.errstate", "numpy.finfo", "numpy.linalg.LinAlgError"}
    for module in ("math", "numpy", "numpy.linalg"):
        names = {name for name in MODULES[module] if f"{module}.{name}" not in compiled}
        row = re.search(rf"^\| `{module}` \|.*\| `([\w ]+)`[^|]*\|$", guide, re.MULTILINE)
        assert set(row[1].split()) == names - {*CONSTANTS, "linalg", "newaxis"}
