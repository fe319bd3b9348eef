"""The catalogue of diagnostics. A code never changes its meaning."""

from __future__ import annotations

import enum
from typing import Literal, TypeAlias

Severity: TypeAlias = Literal["error", "warning", "hint"]


class Layer(enum.Enum):
    """What it takes to find a fault. The value is the hundreds of its code."""

    DECLARATIONS = 0
    LOCAL_RULES = 1
    GRADIENTS = 2
    GLOBAL_RULES = 3
    FUNCTIONS = 4
    SOURCE = 5
    RANKS = 6
    COMMANDS = 7
    REPORT = 8


class Code(enum.Enum):
    """Each member is its number, its title and, unless it is an error, its severity."""

    # Declarations and meshes.
    USER_ERROR = 0, "a type error raised by the program itself"
    ASSERTION_FAILED = 1, "a tensor does not have the type asserted"
    BAD_ANNOTATION = 2, "an annotation contradicts itself or does not fit its tensor"
    UNKNOWN_AXIS = 3, "an axis is not in the current mesh"
    OVERLAPPING_AXES = 4, "axes overlap"
    MESH_MISMATCH = 5, "a type cannot be moved to another mesh"

    # Local rules.
    MISSING_TYPE = 101, "an operand has no type on an axis"
    INVARIANT_MIXED = 102, "an invariant value that takes a gradient meets another type"
    PARTIAL_NONLINEAR = 103, "a pending sum goes into an operation that is not linear in it"
    PARTIAL_AFFINE = 104, "a whole value is added to a pending sum"
    PARTIAL_VARYING = 105, "a pending sum meets a varying value"
    WRITE_CHANGES_TYPE = 106, "an in-place operation would change a tensor's type"
    PARAMETER_OVERWRITTEN = 107, "a write would make a parameter's replicas differ"
    MIXED_MEMORY = 108, "a tensor's parts have types that cannot be read together"
    WRONG_SOURCE = 110, "the input of a collective or conversion is not its `src`"
    SUMMED_TWICE = 111, "a value that is already equal on all ranks is summed across them"
    BAD_TRANSITION = 112, "a collective or conversion has no such `src` and `dst`"

    # Gradients.
    UNREDUCED_GRADIENT = 201, "a gradient is used before it is summed"
    BAD_LOSS = 202, "backward starts from a loss that is neither invariant nor a pending sum"
    BAD_SEED = 203, "the gradient given to backward does not fit the output"
    BAD_BACKWARD = 204, "a backward returns a gradient that contradicts its forward"
    BAD_HOOK = 205, "a hook changes the type of a gradient"
    MIXED_GRADIENT = 206, "a gradient holds both a summed part and a pending share"
    SHARED_GRADIENT = 207, "a backward retypes, in place, a gradient that another branch holds"
    HIDDEN_COLLECTIVE = 208, "backward flows through a change of type that autograd did not see"
    GRADIENT_CUT = 209, "a raw collective cuts the gradient of its input", "warning"
    READ_BEFORE_WAIT = 210, "an asynchronous result is read before `wait()`", "warning"

    # Global rules.
    MISSING_SPEC = 301, "a varying tensor does not say which dim is sharded"
    NEEDS_WHOLE_DIM = 302, "an operation needs all of a dim that is sharded"
    SHARDINGS_DISAGREE = 303, "operands are sharded in ways that do not line up"
    NO_SHARDING_RULE = 304, "no rule says how an operation treats a sharded dim"
    WRONG_SHARD_DIM = 305, "a collective names a dim that the axis does not shard"
    SHARD_ORDER = 306, "axes that share a dim are taken off it out of order"

    # Autograd Functions and hooks.
    UNDECLARED_FUNCTION = 401, "an autograd Function has no declared type"
    BAD_DECLARATION = 402, "a Function's declaration is incomplete or does not fit the call"
    UNDECLARED_HOOK = 403, "a module's backward hook is not declared"

    # Source text.
    UNREADABLE_SOURCE = 501, "a file cannot be read as Python"
    UNUSED_SUPPRESSION = 502, "a suppression comment silences nothing", "warning"
    DROPPED_RESULT = 503, "the result of an out-of-place collective is dropped"
    SKIPPED_COLLECTIVE = 504, "only some ranks reach a collective"
    NEVER_WAITED = 505, "an asynchronous collective is never waited for"
    TOO_COMPLEX = 506, "a function is too complex for the linter to follow", "warning"

    # Real ranks.
    VALUES_DIFFER = 601, "a value typed as equal on all ranks differs between them"
    COLLECTIVES_DIFFER = 602, "the ranks of a group call collectives that do not match"
    RANK_MISSING = 603, "a rank does not come to a collective"
    DEADLOCK = 604, "ranks wait for each other in different collectives"

    # True gradients, and the ranks side by side.
    WRONG_GRADIENT = 611, "an update receives a gradient that is not the true one"
    COPIES_PART = 612, "the copies of a parameter are updated differently"
    UNEQUAL_START = 613, "gradients are combined over ranks whose weights differ"
    STATE_PARTS = 614, "the copies of untrained state that the loss reads differ", "warning"
    SAME_BATCH = 615, "ranks that hold the same weights read the same data", "warning"
    SAME_NOISE = 616, "ranks draw the same random numbers for different data", "warning"
    SAME_MASKS = 617, "ranks draw the same dropout masks for different data", "hint"
    EQUAL_START = 618, "shards or pipeline stages start with equal weights", "warning"
    UNEQUAL_DIVISORS = 619, "each rank divides its loss by a count of its own", "warning"
    OWN_GRADIENT = 620, "a gradient is changed in a way that is taken as meant", "hint"
    DIFFERS_FROM_REFERENCE = 621, "a job trains differently from the same script on one rank"
    NOT_COMPARED = 622, "a job cannot be compared with the same script on one rank", "hint"
    UNRELATED_WEIGHTS = 623, "each rank trains weights of its own", "warning"
    DISCARDED_GRADIENT = 624, "a microbatch's gradient is cleared before the update", "warning"
    LOST_UPDATE = 625, "the updates of a parameter never reach the model"
    # Commands.
    NOTHING_CHECKED = 701, "a run checked nothing that has a type"

    # Profiles.
    REPLICAS_DRIFT = 702, "a parameter's copies start equal and drift apart while it is recorded"
    STALE_FUNCTION = 703, "an autograd Function has changed since it was recorded", "warning"
    NOT_IN_PROFILE = 704, "a profile lacks a parameter, a Function or an axis", "warning"
    PROFILE_CONFLICT = 705, "a profile has conflicting observations", "warning"

    # The verdict.
    UNKNOWN_PARAMETERS = 706, "some trained parameters could not be verified", "warning"
    # Wasted communication.
    SUM_THEN_SHARD = 801, "an all-reduce is only sharded, where a reduce-scatter would do", "hint"
    NEEDLESS_GATHER = 802, "an all-gather brings what every rank has already", "hint"

    def __init__(self, number: int, title: str, severity: Severity = "error") -> None:
        self.id = f"SPMD{number:03}"
        self.layer = Layer(number // 100)
        self.title = title
        self.severity = severity


CODES: dict[str, Code] = {code.id: code for code in Code}
