"""Turning the IR into machine code with llvmlite, for the compiled back ends and for reward code.

The IR is typed already, so going through Numba would only add tenths of a second for each program.
"""

import ctypes
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir as ll

from reflectrl.compiler.ir import (
    Assign,
    Expr,
    For,
    Home,
    If,
    Jump,
    Kind,
    Literal,
    Load,
    Op,
    Program,
    Return,
    Statement,
    Variable,
)

BOOL, INT, REAL = ll.IntType(1), ll.IntType(64), ll.DoubleType()
# (parameters, observation, memory, action) -> the line that failed, or 0
STEP = ll.FunctionType(INT, [REAL.as_pointer()] * 4)
ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "div": "div", "neg": "neg", "quot": "sdiv", "rem": "srem"}
ARITHMETIC |= {"bitand": "and_", "bitor": "or_", "bitxor": "xor"}
RELATIONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


class MachineCode:
    """A compiled function of type `STEP`. Its `address` is valid for as long as this object lives."""

    def __init__(self, assembly: str, memory_words: int) -> None:
        machine = _target_machine()
        module, passes = llvm.parse_assembly(assembly), llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address("step")
        self.memory_words = memory_words  # the memory's size in 8-byte words, which are zero when an episode starts


def machine_code(program: Program) -> MachineCode:
    """Compile a program's step. Programs that differ only in their parameters share one compilation."""
    return _compiled(str(_Emitter(program).module), sum(each.size or 1 for each in program.at(Home.MEMORY)))


_compiled = lru_cache(maxsize=512)(MachineCode)


class BatchCode:
    """A program with no memory and one output, compiled together with a loop over many observations."""

    def __init__(self, program: Program, inputs: int) -> None:
        machine, emitted = _target_machine(), _Emitter(program).module
        _add_batch_loop(emitted, inputs)
        module = llvm.parse_assembly(str(emitted))
        # Unlike a controller's step, this runs millions of times for each compilation, so full optimisation pays.
        passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
        passes.getModulePassManager().run(module, passes)
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3, ctypes.c_int64)
        self._function = signature(self._engine.get_function_address("batch"))

    def __call__(self, parameters: Sequence[float], entries: Sequence[np.ndarray]) -> np.ndarray | None:
        """Return the output for each observation, or None if any step fails. `entries` has an array for each input."""
        arrays = [np.ascontiguousarray(each, float) for each in entries]
        addresses = np.array([each.ctypes.data for each in arrays], np.uintp)
        values, outputs = np.array(parameters, float), np.empty(len(arrays[0]))
        failed_line = self._function(values.ctypes.data, addresses.ctypes.data, outputs.ctypes.data, len(outputs))
        return None if failed_line else outputs


def _add_batch_loop(module: Any, inputs: int) -> None:
    """Add `batch(parameters, entries, outputs, count)`, which returns the line of the first failure, or 0."""
    step, numbers = module.get_global("step"), REAL.as_pointer()
    step.attributes.add("alwaysinline")  # so that entries which the step never reads are not loaded
    step.linkage = "internal"
    function = ll.Function(module, ll.FunctionType(INT, [numbers, numbers.as_pointer(), numbers, INT]), "batch")
    parameters, entries, outputs, count = function.args
    outputs.add_attribute("noalias")
    start, head, body, end = (function.append_basic_block() for _ in range(4))
    b = ll.IRBuilder(start)
    observation = b.gep(b.alloca(ll.ArrayType(REAL, inputs)), [INT(0), INT(0)])
    arrays = [b.load(b.gep(entries, [INT(place)])) for place in range(inputs)]
    b.branch(head)

    b.position_at_end(head)
    row = b.phi(INT)
    row.add_incoming(INT(0), start)
    b.cbranch(b.icmp_signed("<", row, count), body, end)

    b.position_at_end(body)
    for place, array in enumerate(arrays):
        b.store(b.load(b.gep(array, [row])), b.gep(observation, [INT(place)]))
    failed_line = b.call(step, [parameters, observation, numbers(None), b.gep(outputs, [row])])
    with b.if_then(b.icmp_signed("!=", failed_line, INT(0))):
        b.ret(failed_line)
    row.add_incoming(b.add(row, INT(1)), b.block)
    b.branch(head)

    b.position_at_end(end)
    b.ret(INT(0))


def _target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(opt=1, jit=True)


def _type(kind: Kind) -> Any:
    return {Kind.BOOL: BOOL, Kind.REAL: REAL}.get(kind, INT)


def _first_parameter(variable: Variable) -> int | None:
    """Return where a constant lies among the parameters, if it lies there whole and so need not be copied."""
    places = [each.parameter for each in variable.values]
    first = places[0] if places else None
    return first if first is not None and places == list(range(first, first + len(places))) else None


class _Emitter:
    """Writes a program as the LLVM function `step` in `module`."""

    def __init__(self, program: Program) -> None:
        self.module = ll.Module()
        self.module.triple = llvm.get_process_triple()
        function = ll.Function(self.module, STEP, "step")
        self._b = b = ll.IRBuilder(function.append_basic_block())
        self._parameters, observation, memory, action = function.args
        self._storage: dict[Variable, Any] = {}
        self._jumps: dict[Jump, Any] = {}
        for variable in program.variables:
            stored = REAL if variable.kind == Kind.REAL else INT
            if variable.home is Home.MEMORY:
                self._storage[variable] = b.bitcast(memory, stored.as_pointer())
                memory = b.gep(memory, [INT(variable.size or 1)])
            elif variable.home in (Home.OBSERVATION, Home.ACTION):
                self._storage[variable] = observation if variable.home is Home.OBSERVATION else action
            elif (first := _first_parameter(variable)) is not None:
                self._storage[variable] = b.gep(self._parameters, [INT(first)])
            else:
                room = b.alloca(ll.ArrayType(stored, variable.size or 1))
                self._storage[variable] = b.gep(room, [INT(0), INT(0)])
                for place, value in enumerate([*map(self._value, variable.values)] or [INT(0)]):
                    self._store(variable, INT(place), value)
        self._run(program.body)
        b.unreachable()

    def _run(self, body: list[Statement]) -> None:
        b = self._b
        for statement in body:
            match statement:
                case Assign(variable, index, value):
                    self._store(variable, self._value(index) if index else INT(0), self._value(value))
                case If(test, first, second):
                    with b.if_else(self._value(test)) as arms:
                        for arm, inner in zip(arms, (first, second), strict=True):
                            with arm:
                                self._run(inner)
                case For():
                    self._loop(statement)
                case Return(line):
                    b.ret(INT(line))
                case Jump():
                    b.branch(self._jumps[statement])
            if b.block.is_terminated:
                b.position_at_end(b.append_basic_block())

    def _loop(self, loop: For) -> None:
        b, counter, outer = self._b, self._storage[loop.counter], self._jumps
        count, (head, body, end) = self._value(loop.count), (b.append_basic_block() for _ in range(3))
        b.store(INT(-1), counter)
        b.branch(head)
        b.position_at_end(head)
        b.store(b.add(b.load(counter), INT(1)), counter)
        b.cbranch(b.icmp_signed("<", b.load(counter), count), body, end)
        b.position_at_end(body)
        self._jumps = {Jump.CONTINUE: head, Jump.BREAK: end}
        self._run([*loop.body, Jump.CONTINUE])
        self._jumps = outer
        b.unreachable()
        b.position_at_end(end)

    def _store(self, variable: Variable, index: Any, value: Any) -> None:
        stored = REAL if variable.kind == Kind.REAL else INT
        self._b.store(self._converted(value, stored), self._b.gep(self._storage[variable], [index]))

    def _value(self, expression: Expr) -> Any:
        b, wanted = self._b, _type(expression.type.kind)
        match expression:
            case Literal(value, _, parameter):
                if parameter is not None:
                    return b.load(b.gep(self._parameters, [INT(parameter)]))
                return wanted(float(value) if wanted is REAL else int(value))
            case Load(variable, index):
                address = b.gep(self._storage[variable], [self._value(index) if index else INT(0)])
                return self._converted(b.load(address), wanted)
            case Op("choose", (test, chosen, other)):
                return self._choose(self._value(test), chosen, other)
            case Op("and", (first, second)):
                return self._choose(self._value(first), second, None)
            case Op("or", (first, second)):
                return self._choose(self._value(first), None, second)
        return self._converted(self._operate(expression.name, *map(self._value, expression.operands)), wanted)

    def _choose(self, test: Any, *sides: Expr | None) -> Any:
        """Emit a conditional that evaluates only the chosen side. A side that is None stands for the test."""
        b, incoming = self._b, []
        with b.if_else(test) as arms:
            for arm, side in zip(arms, sides, strict=True):
                with arm:
                    incoming.append((self._value(side) if side else test, b.block))
        chosen = b.phi(incoming[0][0].type)
        for value, block in incoming:
            chosen.add_incoming(value, block)
        return chosen

    def _operate(self, name: str, *operands: Any) -> Any:
        b, x, y = self._b, operands[0], operands[-1]
        is_real = x.type == REAL
        if name in ARITHMETIC:
            return getattr(b, "f" * is_real + ARITHMETIC[name])(*operands)
        if name in RELATIONS:
            relate = b.icmp_signed if not is_real else b.fcmp_unordered if name == "ne" else b.fcmp_ordered
            return relate(RELATIONS[name], x, y)
        match name:
            case "convert":
                return x
            case "single":
                return b.fpext(b.fptrunc(x, ll.FloatType()), REAL)
            case "not":
                return b.not_(x)
            case "isfinite":
                return b.fcmp_ordered("<", self._operate("abs", x), REAL(float("inf")))
            case "abs":
                return self._call("llvm.fabs.f64", x) if is_real else self._operate("max", x, b.neg(x))
            case "min" | "max":
                return b.select(self._operate("lt" if name == "min" else "gt", y, x), y, x)
            case "minimum" | "maximum":
                return b.select(self._operate("ne", y, y), y, self._operate(name[:3], x, y))
        return self._call(name, *operands)

    def _call(self, name: str, *operands: Any) -> Any:
        signature = ll.FunctionType(REAL, [REAL] * len(operands))
        return self._b.call(self.module.globals.get(name) or ll.Function(self.module, signature, name), operands)

    def _converted(self, value: Any, wanted: Any) -> Any:
        b = self._b
        if value.type == wanted:
            return value
        if wanted == BOOL:
            return self._operate("ne", value, value.type(0))
        if value.type == BOOL:
            return self._converted(b.zext(value, INT), wanted)
        return b.sitofp(value, REAL) if wanted == REAL else b.fptosi(value, INT)
