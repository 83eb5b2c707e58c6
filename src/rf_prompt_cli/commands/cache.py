"""Show the location and size of the cache of frozen features, or clear it."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="remove every entry")
    parser.add_argument("--cache_dir", help="default: $RF_PROMPT_CACHE, or rf-prompt in the Hugging Face home")


def run(args: argparse.Namespace) -> None:
    from rf_prompt_peft.features.cache import FeatureCache

    cache = FeatureCache(args.cache_dir)
    entry_count, size_bytes = cache.get_usage()
    if args.clear:
        cache.clear()
    print(f"{cache.directory}: {entry_count:,} entries, {size_bytes / 1e9:.2f} GB{', removed' if args.clear else ''}")
