"""Vision models: against transformers, between the roles, and in a whole run."""

import base64
import json
import os
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor

import rlmesh
from rlmesh.chat.format import ChatFormat
from rlmesh.config.schema import ChatConfig, ImagesConfig
from rlmesh.kernels.registry import KERNELS
from rlmesh.models.hf.export import export
from rlmesh.models.hf.tokenizer import open_model
from rlmesh.models.hf.weights import find_model
from rlmesh.models.state_dict import as_stored, stored_rows
from rlmesh.rollout.images import ImageLoader
from rlmesh.rollout.prompts import PromptDataset
from rlmesh.rollout.split import Split
from rlmesh.trainer.reference import Reference
from rlmesh.types import Sampling
from scripts.driver import lines
from scripts.random_models import SMALL_QWEN3_5, SMALL_QWEN3_VL, SMALL_SMOLVLM, save_model
from scripts.small_run import noise_image, share_of_even_ids
from tests import tiny

FP32 = replace(KERNELS["torch-fp32"], dtype=torch.float32)
ROWS = [
    {"prompt": "Is <image> like <image>?", "images": [noise_image(0), noise_image(1)]},
    {"prompt": "No image"},
    {"prompt": "Is <image> like <image>?", "images": [noise_image(0), noise_image(2)]},
    {"prompt": "What is it?", "images": noise_image(3)},
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    shapes = {"qwen3-vl": SMALL_QWEN3_VL, "smolvlm": SMALL_SMOLVLM, "qwen3.5": SMALL_QWEN3_5}
    return cache(lambda name: save_model(tmp_path_factory.mktemp(name), shapes[name]))


@pytest.fixture(params=["qwen3-vl", "smolvlm"])
def folder(request, folders):
    return folders(request.param)


def rendered(folder, rows, **processor_args):
    chat = ChatFormat(open_model(folder)[0], ChatConfig(), folder, takes_images=True)
    split = Split.open(rlmesh.Task(rows, share_of_even_ids), "task", held_out=False)
    images = ImageLoader(folder, ImagesConfig(processor_args=processor_args))
    return list(PromptDataset(split, 0, chat, 4000, images).in_order())


def requests_for(prompts, size=3, max_tokens=6):
    groups = (
        tiny.group(p.tokens, size, max_tokens, draw=p.draw_index, images=p.images) for p in prompts
    )
    return [request for group in groups for request in group]


def answered(prompt, answer, logprobs=0.0):
    sampled = len(prompt.tokens) + np.arange(len(answer))
    tokens = [*prompt.tokens, *answer]
    return tiny.trajectory(tokens, sampled, logprobs, advantages=1.0, images=prompt.images)


def theirs(model, processor, row, prompt, answer):
    """The answer's log-probs, from the row by way of nothing but transformers."""
    images = row.get("images", [])
    images = images if isinstance(images, list) else [images]
    texts = prompt.messages[0]["content"].split("<image>")
    parts = [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})]
    content = [part for part in parts[1:] if part.get("text") != ""]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    inputs = processor(
        text=[text], images=images or None, add_special_tokens=False, return_tensors="pt"
    )
    assert inputs["input_ids"][0].tolist() == prompt.tokens
    inputs["input_ids"] = torch.tensor([prompt.tokens + answer])
    del inputs["attention_mask"]
    if "mm_token_type_ids" in inputs:
        inputs["mm_token_type_ids"] = torch.nn.functional.pad(
            inputs["mm_token_type_ids"], (0, len(answer))
        )
    logits = model(**inputs, use_cache=False).logits[0, len(prompt.tokens) - 1 : -1]
    return logits[:, : len(processor.tokenizer)].log_softmax(1)[range(len(answer)), answer]


@pytest.mark.parametrize("folder", ["qwen3-vl", "smolvlm", "qwen3.5"], indirect=True)
def test_logprobs_and_gradients_are_those_of_transformers(folder):
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor, prompts, answer = (
        AutoProcessor.from_pretrained(folder),
        rendered(folder, ROWS),
        [7, 9, 200],
    )
    expected = [theirs(model, processor, *pair, answer) for pair in zip(ROWS, prompts, strict=True)]
    (-torch.stack(expected).mean()).backward()
    batch = [
        answered(prompt, answer, logprobs.detach().numpy())
        for prompt, logprobs in zip(prompts, expected, strict=True)
    ]
    trainer = tiny.trainer(folder, kernels=FP32, vision="all")
    found = tiny.backward(trainer, batch, None, Sampling()).trainer_logprobs
    np.testing.assert_allclose(found, torch.stack(expected).detach(), atol=1e-4)
    gradients = tiny.named_tensors(trainer.decoder, gradients=True)
    gradients = as_stored(gradients, stored_rows(trainer.decoder))
    for name, weight in model.named_parameters():
        torch.testing.assert_close(gradients[name], weight.grad, atol=1e-4, rtol=1e-3, msg=name)


@torch.no_grad()
def test_the_real_smolvlm_agrees_with_transformers():
    name = os.environ.get("RLMESH_TEST_SMOLVLM", "HuggingFaceTB/SmolVLM-256M-Instruct")
    folder, args = find_model(name, with_weights=True), {"do_image_splitting": False}
    row = {"prompt": "What is it?", "images": noise_image(3)}
    [prompt], processor = (
        rendered(folder, [row], **args),
        AutoProcessor.from_pretrained(folder, **args),
    )
    answer = processor.tokenizer.encode(" An image of noise.", add_special_tokens=False)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    expected = theirs(model, processor, row, prompt, answer)
    spec = tiny.spec_of(folder)
    spec = replace(spec, vision=replace(spec.vision, processor_args=args))
    for kernels, tolerance in ((FP32, 1e-3), (KERNELS["torch-fp32"], 0.15)):
        decoder = tiny.load_weights(tiny.Decoder(spec, kernels).allocate(tiny.CPU, 128))
        [found] = Reference(decoder, 128).score([answered(prompt, answer)], 1.0)
        np.testing.assert_allclose(found, expected, atol=tolerance)


@pytest.mark.parametrize(
    ("vision", "fp8"), [("projector", False), ("all", False), ("frozen", True)]
)
def test_the_roles_agree_however_the_prefill_is_cut(folder, device, vision, fp8):
    requests, decoder = requests_for(rendered(folder, ROWS)), tiny.decoder(folder, device, fp8=fp8)
    samples = tiny.generator(decoder).generate(requests)
    cut = tiny.generator(decoder, max_step_tokens=5, page_size=4).generate(requests[:4])
    assert tiny.same_bits([s.logprobs for s in cut], [s.logprobs for s in samples[:4]])
    batch, sampled = tiny.trajectories(requests, samples), [s.logprobs for s in samples]
    assert tiny.same_bits(Reference(decoder, 50).score(batch, 1.0), sampled)
    trainer = tiny.trainer(folder, device, fp8=fp8, vision=vision)
    assert tiny.same_bits(tiny.backward(trainer, batch, None, Sampling()).trainer_logprobs, sampled)
    learning = tiny.named_tensors(trainer.decoder, gradients=True)
    spec = decoder.spec.vision
    projector = {name for name in learning if name.startswith(spec.projector)}
    tower = {name for name in learning if name.startswith(spec.tower)} - projector
    assert (bool(projector), bool(tower)) == (vision != "frozen", vision == "all")
    assert all(learning[name].any() for name in projector)


@pytest.mark.parametrize("folder", ["qwen3-vl", "smolvlm", "qwen3.5"], indirect=True)
def test_two_images_under_one_text_share_no_keys_and_each_is_encoded_once(folder, monkeypatch):
    images = [noise_image(seed).resize((32, 32)) for seed in range(2)]
    prompts = rendered(folder, [{"prompt": "A long enough text", "image": p} for p in images])
    assert prompts[0].tokens == prompts[1].tokens
    requests = requests_for([replace(prompt, draw_index=0) for prompt in prompts])
    alone = tiny.generator(tiny.decoder(folder)).generate(requests[3:])
    decoder, encoded = tiny.decoder(folder), []
    encode = decoder.vision._encode
    monkeypatch.setattr(decoder.vision, "_encode", lambda x: encoded.append(x) or encode(x))
    samples = tiny.generator(decoder, max_step_tokens=7, page_size=4).generate(requests)
    logprobs = [sample.logprobs for sample in samples]
    assert tiny.same_bits(logprobs[3:], [sample.logprobs for sample in alone])
    assert not tiny.same_bits(logprobs[:3], logprobs[3:])
    assert len(encoded) == 2
    scored = Reference(decoder, 4096).score(tiny.trajectories(requests, samples), 1.0)
    assert tiny.same_bits(scored, logprobs)


@pytest.mark.parametrize("folder", ["qwen3-vl", "smolvlm"], indirect=True)
@pytest.mark.parametrize("decode_steps", [0, 3])
def test_drafts_change_no_bit_after_images(folder, decode_steps):
    requests = requests_for(rendered(folder, ROWS))
    decoder = tiny.decoder(folder)
    expected = tiny.generator(decoder).generate(requests)
    generator = tiny.generator(decoder, decode_steps=decode_steps, draft_tokens=3, page_size=4)
    found = tiny.generate_with_hints(generator, requests, expected, wrong_every=5)
    tiny.assert_same_samples(found, expected)
    assert 0 < sum(s.num_accepted for s in found) < sum(s.num_drafted for s in found)


def test_an_image_token_in_an_answer_is_text(folder):
    [prompt] = rendered(folder, ROWS[3:])
    token, decoder = prompt.images[0].token, tiny.decoder(folder)
    [request] = tiny.group([*prompt.tokens, token, token], 1, 3, images=prompt.images)
    [sample] = tiny.generator(decoder).generate([request])
    [scored] = Reference(decoder, 999).score(
        [answered(prompt, [token, token, *sample.tokens])], 1.0
    )
    assert tiny.same_bits([scored[2:]], [sample.logprobs])


def test_the_towers_gradient_has_the_same_bits_on_any_share_of_the_cores(folder):
    batch = [answered(prompt, [7, 9, 200]) for prompt in rendered(folder, ROWS)]
    assert len(set(tiny.gradients_by_threads(tiny.trainer(folder, vision="all"), batch))) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [SMALL_QWEN3_VL, SMALL_SMOLVLM], ids=["qwen3-vl", "smolvlm"])
def test_the_towers_gradient_repeats_on_a_gpu(tmp_path, shape):
    """With about 4,000 patches, over which torch's attention would add with atomics."""
    sizes = {"hidden_size": 128} | ({"image_size": 256} if shape is SMALL_SMOLVLM else {})
    folder = save_model(tmp_path, shape | {"vision_config": shape["vision_config"] | sizes})
    encoder = tiny.decoder(folder, torch.device("cuda"), trainable=True, vision="all").vision
    if shape is SMALL_QWEN3_VL:
        size = {"shortest_edge": 256**2, "longest_edge": 512**2}
        encoder.spec = replace(encoder.spec, processor_args={"size": size})
    [image] = rendered(folder, ROWS[3:])[0].images

    def gradient():
        encoder.zero_grad()
        features = encoder._features(image)
        assert len(features[0]) >= 1000
        sum(level.square().sum() for level in features).backward()
        return torch.cat([w.grad.flatten() for w in encoder.tower if w.grad is not None])

    first = gradient()
    assert first.any()
    assert all(torch.equal(gradient(), first) for _ in range(4))


def test_a_batch_without_images_leaves_every_weight_a_gradient(folder):
    trainer = tiny.trainer(folder, vision="all")
    tiny.backward(trainer, [answered(*rendered(folder, ROWS[1:2]), [7])], None, Sampling())
    assert all(weight.grad is not None for weight in trainer.decoder.parameters())


def test_an_export_has_every_tensor_and_the_processor_as_it_was_used(folder, tmp_path):
    size = (
        {"shortest_edge": 64, "longest_edge": 128}
        if "qwen" in folder.name
        else {"longest_edge": 16}
    )
    decoder = tiny.decoder(folder, trainable=True, vision="projector")
    decoder.spec = replace(
        decoder.spec, vision=replace(decoder.spec.vision, processor_args={"size": size})
    )
    export(decoder, out := tmp_path / "model")
    before, after = (load_file(f / "model.safetensors") for f in (folder, out))
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name], after[name]) for name in before)
    tokens = [
        rendered(f, ROWS, **args)[0].tokens
        for f, args in ((out, {}), (folder, {"size": size}), (folder, {}))
    ]
    assert tokens[0] == tokens[1] != tokens[2]


@pytest.mark.processes
def test_a_run_with_turns_learns_and_shows_its_images(folders, tmp_path):
    async def play(chat):
        await chat.send()
        await chat.send("And <image>?")

    for number in range(2):
        noise_image(number).save(tmp_path / f"<{number}>.png")
    rows = [{"prompt": "Look", "image": f"<{n}>.png"} for n in range(2)] + [{"prompt": "Listen"}]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = rlmesh.Task(data, share_of_even_ids, episode=play)
    config = rlmesh.Config(model=folders("smolvlm"), task=task, out=tmp_path / "run", steps=2)
    config.rollout.prompts, config.rollout.group_size, config.rollout.max_tokens = 3, 4, 4
    config.trainer.lr = 1e-2
    with rlmesh.Experiment(config) as run:
        assert [line["logprob_gap"] for line in run.train().metrics] == [0.0, 0.0]
        seen = run.sample("What?", images=[noise_image(5)], temperature=0)
    assert (len(seen.images), seen.messages[0]["content"]) == (1, "<image>What?")

    before, after = (load_file(f / "model.safetensors") for f in (config.model, run.out / "model"))
    changed = {name.split(".")[1] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"connector", "text_model", "weight"}
    [image] = next(e["images"] for e in lines(run.out / "episodes.jsonl") if e["row"] == 0)
    assert (image["name"], base64.b64decode(image["thumbnail"])[:2]) == ("<0>.png", b"\xff\xd8")
    page = (run.out / "report.html").read_text()
    assert f'title="&lt;0&gt;.png" src="data:image/jpeg;base64,{image["thumbnail"]}"' in page
    config.trainer.vision = "all"
    with pytest.raises(rlmesh.ConfigError, match=r"its trainer.vision is 'projector'"):
        rlmesh.Experiment(config)
