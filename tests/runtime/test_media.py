"""Images and audio give the values of the checkpoint's own preprocessor and model on one input at a time."""

import numpy as np
import pytest
import torch
import transformers
from conftest import build_tiny_model, make_tokenizer
from PIL import Image
from torch import nn

import shapeprobe as sp

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
SAMPLING_RATE = 16_000


def assert_close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, np.asarray(expected), rtol=tolerance, atol=tolerance)


def save_checkpoint(directory, *parts):
    for part in parts:
        part.save_pretrained(directory)
    return directory


def save_images(directory, images, suffix="png"):
    paths = [directory / f"{index}.{suffix}" for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    return paths


def create_image(height, width, channel_count=3):
    pixels = np.random.default_rng(height).integers(256, size=(height, width, channel_count), dtype=np.uint8)
    return Image.fromarray(pixels.squeeze())


def create_waveforms(*lengths):
    return [np.random.default_rng(row).uniform(0, 0.1, size).astype(np.float32) for row, size in enumerate(lengths)]


def save_waveform(path, waveform, sampling_rate=SAMPLING_RATE):
    pytest.importorskip("soundfile").write(path, waveform, sampling_rate, subtype="FLOAT")
    return path


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def vit():
    return build_tiny_model("vit"), transformers.ViTImageProcessor(size={"height": 16, "width": 16})


def test_images_use_saved_processor(vit, tmp_path):
    model, processor = vit
    images = [create_image(20, 24), create_image(21, 9, 4), create_image(22, 24, 1), create_image(23, 5).convert("P")]
    activations = sp.capture(save_checkpoint(tmp_path / "vit", *vit), save_images(tmp_path, images), pool="first")
    inputs = processor(images, do_convert_rgb=True, return_tensors="pt")
    assert_close(activations["final"], model(**inputs).last_hidden_state[:, 0])
    with pytest.raises(sp.InputError, match="the inputs are text, but ViTModel runs on images"):
        sp.capture(tmp_path / "vit", ["a cat"])


def test_high_bit_depth_is_rescaled_without_clipping(vit, tmp_path):
    model, processor = vit
    pixels = np.asarray(create_image(16, 16, 1))
    arrays = [pixels, pixels.astype(np.uint16) * 257, pixels.astype(np.float32) / 255, pixels.astype(np.float32)]
    paths = save_images(tmp_path, [*map(Image.fromarray, arrays)], "tiff")
    values = sp.capture(model, paths[:3], tokenizer=processor)["final"]
    assert_close(values, values[[0, 0, 0]])
    with pytest.raises(sp.InputError, match=r"3\.tiff has pixel values from \d+ to 25\d, outside the range 0 to 1"):
        sp.capture(model, paths, tokenizer=processor)


def test_single_channel_model_gets_grayscale_images(tmp_path):
    model, image = build_tiny_model("vit", num_channels=1), create_image(16, 16, 1)
    processor = transformers.ViTImageProcessor(do_resize=False, image_mean=[0.5], image_std=[0.5])
    values = sp.capture(model, save_images(tmp_path, [image]), tokenizer=processor, pool="tokens")["final"]
    assert_close(values, model(torch.tensor(np.array(image))[None, None] / 127.5 - 1).last_hidden_state[0])


def test_variable_size_images_match_unbatched_outputs(tmp_path):
    model, processor = nn.Sequential(nn.Conv2d(3, 4, 3)), transformers.ViTImageProcessor(do_resize=False)
    images = [create_image(8, 12), create_image(12, 8), create_image(8, 12)]
    expected = [model(processor(image, return_tensors="pt").pixel_values).mean((2, 3))[0] for image in images]
    activations = sp.capture(model, save_images(tmp_path, images), tokenizer=processor, sites="0")
    assert_close(activations["0"], torch.stack(expected))


@pytest.mark.parametrize(("family", "padding"), [("clip", {}), ("siglip", {"padding": "max_length", "max_length": 8})])
def test_two_tower_model_runs_the_tower_of_its_inputs(family, padding, tmp_path):
    torch.manual_seed(0)
    text_config = SIZES | {"vocab_size": 24, "max_position_embeddings": 8, "bos_token_id": 0, "eos_token_id": 2}
    vision_config = SIZES | {"image_size": 16, "patch_size": 8}
    config = transformers.AutoConfig.for_model(family, text_config=text_config, vision_config=vision_config)
    model, tokenizer = transformers.AutoModel.from_config(config).eval(), make_tokenizer(pad_token="<pad>")
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    loaded = sp.load(save_checkpoint(tmp_path / "model", model, tokenizer, processor))
    images, texts = [create_image(20, 24), create_image(30, 17)], ["a cat", "the dog sat"]
    paths = save_images(tmp_path, images)
    expected = model.get_image_features(**processor(images, return_tensors="pt")).pooler_output
    assert_close(sp.capture(loaded, paths)["output"], expected)
    assert_close(sp.patch(loaded, paths, paths[::-1], "block0", pool="tokens"), expected.flip(0))
    ids = [tokenizer(text, return_tensors="pt", **padding).input_ids for text in texts]
    expected = torch.cat([model.get_text_features(row).pooler_output for row in ids])
    assert_close(sp.capture(loaded, texts)["output"], expected)
    assert "forward" not in vars(loaded.body.module)


@pytest.fixture(scope="module")
def wav2vec2():
    torch.manual_seed(0)
    convolutions = {"conv_dim": (8, 8), "conv_stride": (5, 4), "conv_kernel": (10, 4), "conv_bias": True}
    config = transformers.Wav2Vec2Config(
        **SIZES, **convolutions, num_conv_pos_embeddings=8, num_conv_pos_embedding_groups=4, feat_extract_norm="layer"
    )
    return transformers.Wav2Vec2Model(config).eval(), transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)


@pytest.mark.parametrize("lengths", [(800, 1200, 800, 1600), (900, 900)])
def test_waveforms_are_normalized_and_pooled_over_their_own_frames(wav2vec2, lengths, tmp_path):
    model, extractor = wav2vec2
    loaded, waveforms = sp.load(save_checkpoint(tmp_path / "model", *wav2vec2)), create_waveforms(*lengths)
    settings = {"sampling_rate": SAMPLING_RATE, "return_tensors": "pt"}
    frames = [model(**extractor(waveform, **settings)).last_hidden_state[0] for waveform in waveforms]
    paths = [save_waveform(tmp_path / f"{row}.wav", waveform) for row, waveform in enumerate(waveforms)]
    for inputs in (waveforms, paths, dict(extractor(waveforms, padding=True, **settings))):
        assert_close(sp.capture(loaded, inputs, sites="final")["final"], [each.mean(0) for each in frames])
        assert_close(sp.capture(loaded, inputs, sites="final", pool="tokens")["final"], torch.cat(frames))
    assert_close(sp.intervene(loaded, waveforms, {"block0": torch.clone}), [each[-1] for each in frames])


def test_custom_module_accepts_variable_length_sequences():
    model, sequences = nn.Sequential(nn.Linear(3, 2)), [torch.randn(length, 3) for length in (5, 7, 5)]
    assert_close(sp.capture(model, sequences, pool="last")["0"], [model(each)[-1] for each in sequences])


def test_audio_files_are_mixed_to_mono_and_resampled(tmp_path):
    def create_tone(sampling_rate):
        return np.sin(2 * np.pi * 440 * np.arange(sampling_rate // 10) / sampling_rate)

    path = save_waveform(tmp_path / "stereo.wav", np.outer(create_tone(44_100), [0.2, 0.8]), 44_100)
    extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=False)
    samples = sp.capture(nn.Identity(), [path], tokenizer=extractor, sites="output")["output"][0]
    assert_close(samples[50:-50], 0.5 * create_tone(SAMPLING_RATE)[50:-50], tolerance=2e-3)
    path.write_bytes(b"not audio")
    with pytest.raises(sp.InputError, match=r"cannot read the audio file .*stereo\.wav"):
        sp.capture(nn.Identity(), [path], tokenizer=extractor)


def test_whisper_reads_audio_files_and_never_truncates_silently(tmp_path):
    sizes = {"decoder_attention_heads": 2, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    token_ids = {"decoder_start_token_id": 0, "begin_suppress_tokens": None}
    model = build_tiny_model("whisper", "AutoModelForSpeechSeq2Seq", max_source_positions=50, **sizes, **token_ids)
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    loaded, waveforms = sp.load(save_checkpoint(tmp_path / "model", model, extractor)), create_waveforms(5000, 24_000)
    paths = [save_waveform(tmp_path / f"{row}.wav", waveform) for row, waveform in enumerate(waveforms)]
    with pytest.raises(sp.InputError, match=r"row 1 lasts 1\.5 s, but the model reads 1\.0 s"):
        sp.capture(loaded, paths)
    for end, window in (("end", slice(SAMPLING_RATE)), ("start", slice(-SAMPLING_RATE, None))):
        features = extractor([each[window] for each in waveforms], sampling_rate=SAMPLING_RATE, return_tensors="pt")
        expected = model.get_encoder()(**features).last_hidden_state.mean(1)
        assert_close(sp.capture(loaded, paths, truncate=end)["final"], expected)
    with pytest.raises(sp.InputError, match="the inputs are audio, but LlamaModel runs on text"):
        sp.capture(build_tiny_model("llama"), paths, tokenizer=make_tokenizer())
