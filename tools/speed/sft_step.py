"""The product's real SFT step of a preset, at its last stage."""

from speed.timed_run import Recorder, time_run
from speed.workload import command_line

# What the peers in plain_sft.py do.
SETTINGS = {
    "coconut": {"sft.first_stage": 3, "sft.stage_mixing": 0},
    "packed-tokens": {"latent.per_thought": 2},
}


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--method", required=True)
    parser.add_argument("--profile", action="store_true", help="time the kernels of one more step")
    args, overrides = parser.parse_known_args()
    time_run(args.method, dict(SETTINGS.get(args.method, {})), args, overrides, Recorder())


if __name__ == "__main__":
    main()
