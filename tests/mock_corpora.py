"""Synthetic label files of the four corpora, in their formats, with the published row counts divided by `divisor`."""

from itertools import cycle, islice

from rf_prompt_peft.data.preparing.paper import PAPER


def create_generator_codes(letter, first, last):
    return [f"{letter}{number:02}" for number in range(first, last + 1)]


def enumerate_generators(real_count, fake_count, names, divisor):
    """Yield each row's index and generator, which is `None` for real speech."""
    return enumerate([None] * (real_count // divisor) + list(islice(cycle(names), fake_count // divisor)))


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))


def write_asvspoof2019(root, divisor=1):
    for name, real_count, fake_count, names in (
        ("train.trn", 2580, 22800, create_generator_codes("A", 1, 6)),
        ("dev.trl", 2548, 22296, create_generator_codes("A", 1, 6)),
        ("eval.trl", 7355, 63882, create_generator_codes("A", 7, 19)),
    ):
        write_lines(
            root / f"LA/ASVspoof2019_LA_cm_protocols/ASVspoof2019.LA.cm.{name}.txt",
            (
                f"LA_0001 LA_{name[0].upper()}_{index:07} - " + (f"{generator} spoof" if generator else "- bonafide")
                for index, generator in enumerate_generators(real_count, fake_count, names, divisor)
            ),
        )


def write_asvspoof5(root, divisor=1):
    for name, real_count, fake_count, names in (
        ("train", 18797, 163560, create_generator_codes("A", 1, 8)),
        ("dev.track_1", 31334, 109616, create_generator_codes("A", 9, 16)),
        ("eval.track_1", 138688, 542086, create_generator_codes("A", 17, 32)),
    ):
        write_lines(
            root / f"ASVspoof5/ASVspoof5_protocols/ASVspoof5.{name}.tsv",
            (
                f"S_0001 {name[0].upper()}_{index:010} F C04 2 - "
                + (f"AC1 {generator} spoof -" if generator else "- bonafide bonafide -")
                for index, generator in enumerate_generators(real_count, fake_count, names, divisor)
            ),
        )


def write_codecfake(root, divisor=1):
    subsets = [
        ("train", "p225", 105821, 634926, create_generator_codes("F", 1, 6)),
        ("dev", "p226", 13228, 79368, create_generator_codes("F", 1, 6)),
    ]
    subsets += [(f"C{index}", "p227", 13228, 132277 if index == 7 else 13228, [f"F0{index}"]) for index in range(1, 8)]
    for name, speaker, real_count, fake_count, names in subsets:
        write_lines(
            root / f"CodecFake/label/{name}.txt",
            (
                f"{generator}_{speaker}_{index}.wav fake {generator[-1]} "
                if generator
                else f"{speaker}_{index}.wav real 0"
                for index, generator in enumerate_generators(real_count, fake_count, names, divisor)
            ),
        )


def write_atadd(root, divisor=1):
    m2, m4 = PAPER["generators"]["atadd_track2_speech"].values()
    for name, row_count, names in (
        ("train", 146781, m2[:15] + m4[:5]),
        ("dev", 91069, m2[:15] + m4[:5]),
        ("eval", 229373, m2[15:] + m4[5:]),
    ):
        rows = ["name,label,type,generator,caption"]
        for index, generator in enumerate_generators(row_count // 4, row_count - row_count // 4, names, divisor):
            audio_type = "speech" if index % 3 else "music"
            fields = (
                f"fake,{audio_type},{generator if index % 3 else 'MusicGen'}" if generator else f"real,{audio_type},-"
            )
            rows.append(f'ATADD_T2_{name.title()}_{index:06}.flac,{fields},"one, two"')
        write_lines(root / f"AT-ADD-Track2/T2/label/{name}.csv", rows)


def write_corpora(root, divisor=1):
    for write_corpus in (write_asvspoof2019, write_asvspoof5, write_codecfake, write_atadd):
        write_corpus(root, divisor)
