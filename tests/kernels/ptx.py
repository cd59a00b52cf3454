"""Runs the part of PTX that Triton emits for the scan, with one array element for each thread of each program.

It stops at an access that is misaligned or outside its tensor, at warps that write different values to one place,
and at warps that share memory with no barrier between. Its exponential and division are more exact than a GPU's.
"""

import operator
import re

import numpy as np

TYPES = {
    f"{kind}{bits}": np.dtype(f"{code}{bits // 8}")
    for kind, code in zip("busf", "uuif", strict=True)
    for bits in (16, 32, 64)
}
TYPES |= {
    "b8": np.dtype("u1"),
    "u8": np.dtype("u1"),
    "s8": np.dtype("i1"),
    "pred": np.dtype(bool),
    "bf16": np.dtype("u2"),
}
ARITHMETIC = {
    "mov": lambda a: a,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: (a.astype("f8") * b + c).astype(a.dtype),
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "neg": operator.neg,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": lambda a: 1 / a,
}
COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


class UnknownInstruction(Exception):
    pass


def parse(ptx):
    """The kernel's (guard, words of the opcode, operands), and where each label stands."""
    body = re.sub(r"//.*|^\s*\.loc.*", "", ptx[ptx.index("\n{", ptx.index(".entry")) :], flags=re.M)
    code, labels = [], {}
    for statement in body.partition(".file")[0].partition(".section")[0].split(";"):
        for label in re.findall(r"(\$\w+):", statement):
            labels[label] = len(code)
        statement = re.sub(r"\$\w+:", "", statement).lstrip("{} \t\n")
        if match := re.fullmatch(r"(?:@(\S+)\s+)?([a-z][\w.:]*)\s*(.*)", statement, re.S):
            operands = [text.strip() for text in re.findall(r"\s*(?:\{[^}]*\}|[^,]+)", match[3]) if text.strip()]
            code.append((match[1], [word.partition("::")[0] for word in match[2].split(".")], operands))
    return code, labels


def listed(operand):
    return [name.strip() for name in operand.strip("{}").split(",")]


class Machine:
    def __init__(self, parameters, memory, grid, threads, shared_bytes):
        """`memory` maps the address of each tensor's storage to its bytes."""
        self.parameters, self.memory, self.shared_bytes = parameters, memory, shared_bytes
        programs = int(np.prod(grid))
        self.index = np.arange(programs * threads)
        self.program, self.lane = self.index // threads, self.index % 32
        self.shared = np.full(programs * shared_bytes, 0xFF, "u1")  # what was never written reads as NaN
        self.warp = (1 << self.index % threads // 32).astype("u4")
        # For each shared byte, the warps that have read and written it since the last barrier.
        self.readers, self.writers = np.zeros((2, len(self.shared)), "u4")
        special = {"%tid.x": self.index % threads, "global_smem": 0 * self.index}
        special |= zip(("%ctaid.x", "%ctaid.y", "%ctaid.z"), np.unravel_index(self.program, grid), strict=False)
        self.registers = {name: value.astype("u8") for name, value in special.items()}

    def run(self, ptx):
        """After a branch, the threads that are furthest back go first, until the others are reached."""
        code, labels = parse(ptx)
        waiting = {0: np.ones(len(self.index), bool)}
        while waiting:
            active = waiting.pop(place := min(waiting))
            guard, (name, *words), operands = code[place]
            self.on = active & self.get(guard, "pred") if guard else active
            onward = [(place + 1, active)]
            if name in ("bra", "ret"):
                onward = [(place + 1, active & ~self.on), *((labels[label], self.on) for label in operands)]
            else:
                step = getattr(self, f"do_{name}", None)
                if step is None and name not in ARITHMETIC:
                    raise UnknownInstruction(".".join([name, *words]))
                step(words, *operands) if step else self.compute(name, words, *operands)
            for place, threads in onward:
                if threads.any():
                    waiting[place] = waiting.get(place, False) | threads

    def get(self, operand, kind):
        dtype = TYPES[kind]
        if operand[0] == "!":
            return ~self.get(operand[1:], kind)
        if operand[0] in "-0123456789":
            number = int(operand[2:], 16) if operand[:2] in ("0f", "0d") else int(operand.rstrip("U"), 0)
            bits = np.full(len(self.index), number % 2**64, "u8")
        else:
            bits = self.registers.get(operand, np.full(len(self.index), 2**64 - 1, "u8"))
        return bits != 0 if kind == "pred" else bits.astype(f"u{dtype.itemsize}").view(dtype)

    def set(self, name, value):
        bits = value.view(f"u{value.itemsize}").astype("u8") if value.dtype.kind == "f" else value.astype("u8")
        self.registers[name] = bits if self.on.all() else np.where(self.on, bits, self.get(name, "b64"))

    def compute(self, name, words, target, *sources):
        if "hi" in words or words[-1] not in TYPES or words[-1] == "bf16":
            raise UnknownInstruction(".".join([name, *words]))
        values = [self.get(source, words[-1]) for source in sources]
        if "wide" in words:
            wide = f"{words[-1][0]}{2 * int(words[-1][1:])}"
            values = [*(value.astype(TYPES[wide]) for value in values[:2]), *(self.get(s, wide) for s in sources[2:])]
        self.set(target, ARITHMETIC[name](*values))

    def do_mov(self, words, target, source):
        if "{" not in target + source:
            return self.compute("mov", words, target, source)
        parts = listed(target if "{" in target else source)
        bits = int(words[-1][1:]) // len(parts)
        if "{" in source:
            return self.set(target, sum(self.get(p, f"b{bits}").astype("u8") << bits * i for i, p in enumerate(parts)))
        whole = self.get(source, words[-1])
        for i, part in enumerate(parts):
            self.set(part, whole >> bits * i)

    def do_shl(self, words, target, value, by):
        value = self.get(value, words[-1])
        self.set(target, value << np.minimum(self.get(by, "u32"), 64).astype(value.dtype))

    def do_shr(self, words, target, value, by):
        value = self.get(value, words[-1])
        self.set(target, value >> np.minimum(self.get(by, "u32"), 64).astype(value.dtype))

    def do_bfe(self, words, target, value, start, length):
        value, start, length = self.get(value, words[-1]), int(start), int(length)
        spare = 8 * value.itemsize - length
        self.set(target, value << spare - start >> spare)

    def do_prmt(self, words, target, low, high, choice):
        pair = self.get(low, "b32").astype("u8") | self.get(high, "b32").astype("u8") << 32
        choices = [self.get(choice, "b64") >> 4 * i & 15 for i in range(4)]
        picked = [pair >> 8 * (choice & 7) & 255 for choice in choices]
        picked = [np.where(c & 8, (byte >> 7) * 255, byte) for c, byte in zip(choices, picked, strict=True)]
        self.set(target, sum(byte << 8 * i for i, byte in enumerate(picked)))

    def do_setp(self, words, target, first, second):
        a, b = self.get(first, words[-1]), self.get(second, words[-1])
        unordered, test = np.isnan(a) | np.isnan(b), words[0]
        if test in ("nan", "num"):
            return self.set(target, unordered == (test == "nan"))
        self.set(target, np.where(unordered, test.endswith("u"), COMPARISONS[test[:2]](a, b)))

    def do_selp(self, words, target, first, second, condition):
        self.set(target, np.where(self.get(condition, "pred"), self.get(first, words[-1]), self.get(second, words[-1])))

    def do_cvt(self, words, target, *sources):
        """Two sources fill the upper and the lower half of one register."""
        to, of = words[-2].removesuffix("x2"), words[-1]
        if any(word.endswith("i") or word == "sat" for word in words):
            raise UnknownInstruction(".".join(["cvt", *words]))
        values = [self.get(source, of) for source in sources]
        if of == "bf16":
            values = [(value.astype("u4") << 16).view("f4") for value in values]
        if to == "bf16":  # to the nearest, and at a tie to the even one
            rounded = [(v.view("u4") + 0x7FFF + (v.view("u4") >> 16 & 1)) >> 16 for v in values]
            values = [np.where(np.isnan(v), 0x7FFF, bits) for v, bits in zip(values, rounded, strict=True)]
        first, *second = (value.astype(TYPES[to]) for value in values)
        self.set(target, first.view("u2").astype("u4") << 16 | second[0].view("u2") if second else first)

    def do_shfl(self, words, target, value, offset, bounds, _):
        offset, bounds = self.get(offset, "s32") & 31, self.get(bounds, "s32")
        segment = bounds >> 8 & 31
        limit = self.lane & segment | bounds & 31 & ~segment
        lanes = {"up": self.lane - offset, "down": self.lane + offset, "bfly": self.lane ^ offset}
        source = lanes.get(words[1], self.lane & segment | offset & ~segment)
        source = np.where(source >= limit if words[1] == "up" else source <= limit, source, self.lane)
        self.set(target, self.get(value, "b32")[self.index - self.lane + source])

    def do_redux(self, words, target, value, members):
        if members != "-1":
            raise UnknownInstruction("redux over a part of a warp")
        reduce = {"xor": np.bitwise_xor, "add": np.add}[words[1]].reduce
        self.set(target, reduce(self.get(value, words[-1]).reshape(-1, 32), axis=1).repeat(32))

    def do_bar(self, words, *_):
        if "warp" not in words:
            self.readers[:] = self.writers[:] = 0

    def read(self, memory, threads, positions):
        if memory is self.shared:
            warp, writers = self.warp[threads, None], self.writers[positions]
            assert ((writers == 0) | (writers & warp != 0)).all(), "a warp reads what another wrote, with no barrier"
            np.bitwise_or.at(self.readers, positions, warp)
        return memory[positions]

    def write(self, memory, threads, positions, values):
        """Lanes of one warp may disagree: after a fused multiply-add, their copies of a sum differ in the last bit."""
        written = []
        for warp in np.unique(self.warp[threads]):
            own = self.warp[threads] == warp
            at, before = positions[own], memory[positions[own]]
            memory[at] = values[own]
            written.append((at, memory[at]))
            if memory is self.shared:
                is_alone = (self.readers[at] | self.writers[at]) & ~warp == 0
                assert (is_alone | (memory[at] == before)).all(), "a warp overwrites what another uses, with no barrier"
                self.writers[at] |= warp
        assert all((memory[at] == kept).all() for at, kept in written), "warps write different values to one place"

    def address(self, operand, kind):
        base, _, offset = (text.strip() for text in operand.strip("[]").partition("+"))
        return self.get(base, kind).astype("i8") + int(offset or 0)

    def places(self, words, operand, size):
        """Each piece of memory, the threads that touch it, and their (threads, size) positions in it."""
        at = self.address(operand, "s32" if "shared" in words else "u64")
        assert not (at[self.on] % size).any(), "misaligned access"
        if "shared" in words:
            assert ((at >= 0) & (at + size <= self.shared_bytes))[self.on].all(), "outside shared memory"
            return [(self.shared, self.on, (at + self.program * self.shared_bytes)[self.on, None] + np.arange(size))]
        found, lost = [], self.on.copy()
        for start, memory in self.memory.items():
            if (inside := lost & (at >= start) & (at + size <= start + len(memory))).any():
                found.append((memory, inside, at[inside, None] - start + np.arange(size)))
                lost &= ~inside
        assert not lost.any(), "outside every tensor"
        return found

    def do_ld(self, words, targets, address):
        names, dtype = listed(targets), TYPES[words[-1]]
        if "param" in words:
            number = int(re.search(r"param_(\d+)", address)[1])
            value = self.parameters[number] if number < len(self.parameters) else 0  # Triton adds scratch pointers
            return self.set(targets, np.full(len(self.index), value).astype(dtype))
        loaded = np.zeros((len(self.index), len(names) * dtype.itemsize), "u1")
        for memory, threads, positions in self.places(words, address, loaded.shape[1]):
            loaded[threads] = self.read(memory, threads, positions)
        for name, column in zip(names, loaded.view(dtype).T, strict=True):
            self.set(name, column)

    def do_st(self, words, address, sources):
        stored = np.stack([self.get(name, words[-1]) for name in listed(sources)], axis=1).view("u1")
        for memory, threads, positions in self.places(words, address, stored.shape[1]):
            self.write(memory, threads, positions, stored[threads])

    def matrix_places(self, words, address, number):
        """Eight lanes give the rows of an 8 x 8 matrix of 16-bit values, and each lane holds two neighbours."""
        rows = self.address(address, "s32") + self.program * self.shared_bytes
        row, column = (self.lane // 4)[:, None], (self.lane % 4 * 2)[:, None] + np.arange(2)
        if "trans" in words:
            row, column = column, row
        at = rows[(self.index - self.lane)[:, None] + 8 * number + row] + 2 * column
        return (at[:, :, None] + np.arange(2)).reshape(-1, 4)

    def do_ldmatrix(self, words, targets, address):
        places = [self.matrix_places(words, address, number) for number in range(len(listed(targets)))]
        for name, positions in zip(listed(targets), places, strict=True):
            self.set(name, self.read(self.shared, self.on, positions).view("u4")[:, 0])

    def do_stmatrix(self, words, address, sources):
        for number, name in enumerate(listed(sources)):
            values = self.get(name, "b32")[:, None].view("u1")
            self.write(self.shared, self.on, self.matrix_places(words, address, number), values)
