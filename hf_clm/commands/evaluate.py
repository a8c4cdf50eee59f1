"""hf-clm eval: score a model or an export. Given a run folder, compare the models in it."""

from collections.abc import Sequence

from hf_clm.commands.flags import Parser, output_kept_for_json, positive_int


def command(argv: Sequence[str]) -> int:
    parser = Parser(
        "eval",
        usage="MODEL [--validation_file PATH] [--eval_tasks TASK ...] [--key value ...]",
        description=f"{__doc__} It takes the model, data and task keys of `hf-clm train` too.",
    )
    parser.add_argument(
        "--stride",
        type=positive_int,
        metavar="N",
        help="slide a window of block_size by N tokens, scoring each token once",
    )
    parser.add_argument(
        "--worst", type=positive_int, metavar="N", help="list the N documents with the highest loss, by file and row"
    )
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object, and nothing else, on standard output"
    )
    flags, other_arguments = parser.parse_known_args(argv)
    if not other_arguments or other_arguments[0].startswith("-"):
        parser.error("give the model first: a hub name, an export or a run folder")
    model, *setting_flags = other_arguments

    # These are slow to import, so --help and mistakes in the flags come first.
    from hf_clm.commands import scoring
    from hf_clm.system import console, disk, ranks

    with output_kept_for_json(flags.json):
        result = scoring.score_and_show(model, setting_flags, stride=flags.stride, worst=flags.worst)
    if flags.json and console.prints_for_node():
        print(disk.to_json(result))
    ranks.leave()
    return 0
