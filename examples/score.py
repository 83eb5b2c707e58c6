"""Score recordings: python examples/score.py DETECTOR PATH..."""

import sys

from rf_prompt_peft import Detector

detector = Detector.from_pretrained(sys.argv[1])
for result in detector.stream(sys.argv[2:]):
    if result.reason:
        print("No verdict:", result.reason)
        continue
    print(f"{result.path} is {result.verdict} (probability of fake {result.fake_probability:.0%})")
    for segment in result.suspect:
        print(f"  suspect from {segment.start:.0f} s to {segment.end:.0f} s")
