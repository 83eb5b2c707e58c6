"""Build the five protocols as a Hugging Face dataset, from the corpora, the authors' manifests or a custom pool."""

import argparse
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output_dir", required=True, type=Path, help="the dataset directory to write")
    parser.add_argument(
        "--data_root",
        help="the base directory of audio paths (default: $RFPROMPT_DATA_ROOT); "
        "with no other source, the corpora in it are read",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--manifests", help="the authors' published zip file, or its extracted directory")
    source.add_argument(
        "--pool", help="a CSV file of utt_id, audio_path, label, dataset, generator, split and optionally mechanism"
    )
    source.add_argument("--allow_missing", action="store_true", help="skip the corpora that are missing")
    parser.add_argument("--seed", type=int, default=2026, help="the seed for sampling and assignment (default: 2026)")
    parser.add_argument("--skip_audio_check", action="store_true", help="do not check that the audio files exist")
    parser.add_argument(
        "--push_to_hub",
        nargs="?",
        const="",
        metavar="HUB_ID",
        help="upload the rows, without audio, as a private dataset (default name: the output directory's)",
    )
    parser.add_argument("--public", action="store_true", help="with --push_to_hub, make the dataset public")


def run(args: argparse.Namespace) -> None:
    from rf_prompt_peft.data.hub import push_dataset
    from rf_prompt_peft.data.prepared import check_output_dir
    from rf_prompt_peft.data.preparing import prepare_from_corpora, prepare_from_manifests, prepare_from_pool

    output_dir, require_audio = args.output_dir.expanduser(), not args.skip_audio_check
    check_output_dir(output_dir)
    if args.manifests:
        prepared = prepare_from_manifests(args.manifests, args.data_root, require_audio)
    elif args.pool:
        prepared = prepare_from_pool(args.pool, args.data_root, args.seed, require_audio)
    else:
        prepared = prepare_from_corpora(args.data_root, args.seed, args.allow_missing, require_audio)
    prepared.save(output_dir)
    print(prepared.format_counts())
    audio_status = "exists" if require_audio else "was not checked"
    print(
        f"{prepared.provenance}\nValidated: the protocols contain the same clips, none is in two splits or tasks, "
        f"every split has both classes, and the audio in {prepared.data_root} {audio_status}.\nWrote {output_dir}",
        file=sys.stderr,
    )
    if args.push_to_hub is not None:
        url = push_dataset(output_dir, args.push_to_hub or output_dir.resolve().name, args.public)
        print(f"Pushed {url}", file=sys.stderr)
