"""What the tests of the benchmark share."""

from treadle.bench import timing

BRIEF = timing.Schedule(rounds=1, burst_seconds=0, rest_seconds=0)
