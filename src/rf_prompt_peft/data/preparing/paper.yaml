# The fixed pool of Xie et al., "Learning as Deepfakes Evolve" (arXiv:2609.37586). All entries are in task order.

# The authors' task names.
dataset_tasks: {asv19_la: asv19, asvspoof5_track1: asv5, codecfake: codecfake, atadd_track2_speech: atadd_t2_speech}
mechanism_tasks: {M1: classical_waveform, M2: neural_vocoder, M3: neural_codec, M4: codec_token_alm}

# Real clips from each dataset.
real: {train: 2400, dev: 2400, eval: 5000}

# Table 5: fake clips.
fakes:
  M1:
    train: {asv19_la: 2400}
    dev: {asv19_la: 2000, asvspoof5_track1: 400}
    eval: {asv19_la: 3890, asvspoof5_track1: 1110}
  M2:
    train: {asv19_la: 100, asvspoof5_track1: 800, atadd_track2_speech: 1500}
    dev: {asv19_la: 105, asvspoof5_track1: 735, atadd_track2_speech: 1560}
    eval: {asv19_la: 942, asvspoof5_track1: 2030, atadd_track2_speech: 2028}
  M3:
    train: {codecfake: 2400}
    dev: {codecfake: 2400}
    eval: {codecfake: 5000}
  M4:
    train: {atadd_track2_speech: 2400}
    dev: {atadd_track2_speech: 2400}
    eval: {asvspoof5_track1: 385, atadd_track2_speech: 4615}

# Table 6: generators.
generators:
  asv19_la:
    M1: [A02, A03, A04, A05, A06, A11, A13, A14, A16, A17, A18, A19]
    M2: [A01, A07, A08, A09, A10, A12, A15]
  asvspoof5_track1:
    M1: [A12, A19, A20]
    M2: [A01, A02, A03, A04, A05, A06, A07, A08, A09, A10, A11, A13, A14, A15, A16, A17, A18, A21, A22, A23, A24, A25,
         A26, A27, A28, A30, A31, A32]
    M4: [A29]
  codecfake:
    M3: [F01, F02, F03, F04, F05, F06, F07]
  atadd_track2_speech:
    M2: [BigVGAN, DiffGANTTS, DiffSpeech_fastdiff, E2TTS, F5TTS, FastDiff, FastPitch_fastdiff, FastSpeech2_fastdiff,
         GlowTTS, GradTTS, HiFiGAN, Kokoro, MBMelGAN, MelGAN, MeloTTS, OpenVoice2, ParallelWaveGAN,
         PortaSpeech_normal_fastdiff, SeedVC1, StarGANv2VC, StyleMelGAN, StyleSpeech, StyleTTS2, Tacotron2, VITS,
         WaveGlow, WaveNet, prodiff_teacher_fastdiff]
    M4: [ChatTTS, CosyVoice, CosyVoice2, CosyVoice3, FireRedTTS2, Fish, GPTSoVITS, IndexTTS1, IndexTTS1.5, IndexTTS2,
         Llasa1B, Llasa3B, Llasa8B, ParlerTTSmini, SparkTTS, StepAudioTTS, Tortoise]
