"""The code in docs/other-trainers.md, on the real accelerate, Hugging Face Trainer, peft and Lightning."""

import copy

import pytest
import torch
from support import toy
from support.manual import example
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import mmopt_plugin

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_cpu_kernels")]

STEPS = 6


@pytest.fixture(autouse=True)
def _no_trace_left(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)


def language_model(dtype=torch.bfloat16, layers=1):
    transformers = pytest.importorskip("transformers", minversion="5")
    torch.manual_seed(0)
    sizes = dict(vocab_size=32, hidden_size=64, intermediate_size=512, num_hidden_layers=layers)
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config).to(dtype)


def sentences():
    return [dict(input_ids=row, labels=row) for row in (torch.arange(48)[:, None] + torch.arange(8)) % 32]


def loss_of(model):
    tokens = torch.stack([sentence["input_ids"] for sentence in sentences()])
    return model(input_ids=tokens, labels=tokens).loss


def hugging_face(model, *, in_backward=False, **settings):
    """The page's Trainer, for a short run."""
    build, step_in_backward = example("hugging-face"), example("hugging-face-in-backward")
    short = dict(max_steps=STEPS, save_steps=STEPS // 2, logging_steps=1, use_cpu=True, disable_tqdm=True)
    names = dict(model=model, dataset=sentences(), settings={**short, **settings})
    exec(build.replace("warmup_steps=100", "warmup_steps=2, **settings"), names)
    if in_backward:
        exec(step_in_backward, names)
    return names["trainer"]


def is_quantised(optimizer):
    return any(state["exp_avg"].dtype == torch.int8 for state in optimizer.state.values())


def test_the_hugging_face_trainer_follows_its_own_adamw():
    start, ours, theirs = (language_model(torch.float32) for _ in range(3))
    (trainer := hugging_face(ours)).train()
    type(trainer)(model=theirs, args=trainer.args, train_dataset=sentences()).train()

    assert type(trainer.optimizer.optimizer) is mmopt_plugin.AdamW8bit and is_quantised(trainer.optimizer)
    assert [group["weight_decay"] for group in trainer.optimizer.param_groups] == [0.01, 0]
    start, ours, theirs = (nn.utils.parameters_to_vector(m.parameters()) for m in (start, ours, theirs))
    assert (ours - theirs).norm() < 0.05 * (theirs - start).norm()


@pytest.mark.parametrize("in_backward", [False, True])
def test_the_hugging_face_trainer_resumes_a_bf16_run_exactly(in_backward):
    whole, resumed = language_model(), language_model()
    hugging_face(whole, in_backward=in_backward).train()
    hugging_face(resumed, in_backward=in_backward).train(
        resume_from_checkpoint=f"run/checkpoint-{STEPS // 2}"
    )
    assert loss_of(whole) < loss_of(language_model())
    toy.assert_same_weights(resumed, whole)


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_the_hugging_face_trainer_gets_the_same_bits_in_backward_and_is_told_of_its_norm(
    micro_batches, caplog
):
    plain, in_backward = language_model(), language_model()
    settings = dict(max_grad_norm=0, gradient_accumulation_steps=micro_batches)
    hugging_face(plain, **settings).train()
    (trainer := hugging_face(in_backward, in_backward=True, **settings)).train()
    toy.assert_same_weights(in_backward, plain)
    assert [line["grad_norm"] for line in trainer.state.log_history[:STEPS]] == [0] * STEPS
    assert sum("reads 0" in message for message in caplog.messages) == 1


def test_the_hugging_face_trainers_default_clipping_moves_into_backward():
    (trainer := hugging_face(language_model(), in_backward=True)).train()
    assert all("grad_norm_share" in state for state in trainer.optimizer.state.values())


def test_the_hugging_face_trainers_weight_decay_overrides_the_dicts():
    trainer = hugging_face(language_model())
    trainer.optimizer_cls_and_kwargs[1]["weight_decay"] = 0.5
    assert [group["weight_decay"] for group in trainer.create_optimizer().param_groups] == [0.01, 0]


def test_the_hugging_face_trainer_goes_back_to_its_own_adamw():
    ours, theirs = language_model(torch.float32), language_model(torch.float32)
    (trainer := hugging_face(ours)).train()
    checkpoint = f"run/checkpoint-{STEPS // 2}"
    halfway = type(ours).from_pretrained(checkpoint)
    exec(example("hugging-face-going-back"), dict(trainer=hugging_face(theirs), checkpoint=checkpoint))
    type(trainer)(model=theirs, args=trainer.args, train_dataset=sentences()).train(checkpoint)

    halfway, ours, theirs = (nn.utils.parameters_to_vector(m.parameters()) for m in (halfway, ours, theirs))
    assert (ours - theirs).norm() < 0.05 * (ours - halfway).norm()


@pytest.mark.parametrize("accumulation_steps", [1, 2])
def test_accelerate_steps_in_backward(accumulation_steps):
    batches = DataLoader(sentences(), batch_size=12)
    names = dict(model=language_model(torch.float32), batches=batches, accumulation_steps=accumulation_steps)
    exec(example("accelerate"), names)
    assert {state["step"] for state in names["optimizer"].state.values()} == {4 // accumulation_steps}
    assert names["model"].training and names["handle"].grad_norm > 0
    assert loss_of(names["model"]) < loss_of(language_model())


def with_lora(plus):
    pytest.importorskip("peft")
    names = dict(model=language_model())
    exec(example("peft") + (example("lora-plus") if plus else ""), names)
    return names["model"], names["optimizer"]


def train(model, optimizer, steps):
    for _ in range(steps):
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("plus", [False, True], ids=["LoRA", "LoRA+"])
def test_peft_trains_bf16_adapters_alone_and_resumes_exactly_in_backward(plus):
    model, optimizer = with_lora(plus)
    start, first_loss = copy.deepcopy(model.state_dict()), loss_of(model)
    train(model, optimizer, 2)
    model.save_pretrained("adapter", save_embedding_layers=False)
    torch.save(optimizer.state_dict(), "optimizer.pt")
    train(model, optimizer, 2)

    assert loss_of(model) < first_loss and is_quantised(optimizer)
    for name, param in model.named_parameters():
        assert param.dtype == torch.bfloat16
        assert torch.equal(param, start[name]) == ("lora_" not in name), name
    assert max(group["lr"] for group in optimizer.param_groups) == (16e-4 if plus else 1e-4)

    resumed, optimizer = with_lora(plus)
    resumed.load_adapter("adapter", "default", is_trainable=True, autocast_adapter_dtype=False)
    optimizer.load_state_dict(torch.load("optimizer.pt", weights_only=True))
    mmopt_plugin.step_in_backward(optimizer, max_grad_norm=None)
    train(resumed, optimizer, 2)
    toy.assert_same_weights(resumed, model)


@pytest.fixture
def page():
    """What the page's Lightning section defines."""
    pytest.importorskip("lightning")
    exec(example("lightning") + example("lightning-in-backward"), names := {})
    return names


def denoiser(page):
    torch.manual_seed(0)
    return page["Denoiser"](nn.Sequential(nn.Conv2d(4, 128, 3, padding=1), nn.GELU(), nn.Conv2d(128, 4, 1)))


def fit(page, module, *, epochs=2, in_backward=False, resume=None, **settings):
    clean, noise = torch.randn(2, STEPS, 4, 4, 4, generator=torch.Generator().manual_seed(0))
    quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
    trainer = page["lightning"].Trainer(
        **{"precision": "bf16-true", **quiet, **settings},
        accelerator="cpu",
        max_epochs=epochs,
        enable_checkpointing=False,
        callbacks=[page["StepInBackward"]()] * in_backward,
    )
    batches = DataLoader(TensorDataset(clean + noise, clean))
    trainer.fit(module, batches, ckpt_path=resume, weights_only=True)
    return trainer


@pytest.mark.parametrize("in_backward", [False, True])
def test_lightning_resumes_a_bf16_run_exactly_as_a_plain_loop_would_run_it(page, in_backward):
    fit(page, denoiser(page), epochs=1, in_backward=in_backward).save_checkpoint("half.ckpt")
    trainer = fit(page, resumed := denoiser(page), in_backward=in_backward, resume="half.ckpt")
    assert is_quantised(trainer.optimizers[0])
    assert all((param.grad is None) == in_backward for param in resumed.parameters())

    plain = denoiser(page).bfloat16()
    optimizer, schedule = plain.configure_optimizers().values()
    for batch in [*trainer.train_dataloader] * 2:
        plain.training_step([each.bfloat16() for each in batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule["scheduler"].step()
    toy.assert_same_weights(resumed, plain)
    assert not torch.equal(plain.network[0].weight, denoiser(page).bfloat16().network[0].weight)


def test_lightning_accumulates_in_backward_as_it_does_without(page):
    modules = denoiser(page), denoiser(page)
    for module, in_backward in zip(modules, (True, False), strict=True):
        fit(page, module, in_backward=in_backward, accumulate_grad_batches=2)
    toy.assert_same_weights(*modules)


def test_lightnings_loss_scaler_is_refused(page):
    from lightning.pytorch.plugins import MixedPrecision

    # Lightning itself replaces "16-mixed" with bf16 on a CPU.
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    with pytest.raises(RuntimeError, match="loss scaler"):
        fit(page, denoiser(page), in_backward=True, precision=None, plugins=[plugin])


def test_a_second_fit_takes_over_from_hooks_that_remain(page):
    modules = denoiser(page), denoiser(page)
    for module in modules:
        trainer = fit(page, module, epochs=1, in_backward=True)
        if module is modules[0]:
            mmopt_plugin.step_in_backward(trainer.optimizers[0], max_grad_norm=None)
        fit(page, module, epochs=1, in_backward=True)
    toy.assert_same_weights(*modules)


def test_muon_under_the_hugging_face_trainer_leaves_the_embeddings_to_adamw():
    model = language_model(torch.float32, layers=2)
    args = hugging_face(model).args
    exec(example("hugging-face-muon"), names := dict(model=model, args=args, dataset=sentences()))
    before = loss_of(model)
    names["trainer"].train()
    routes = names["trainer"].optimizer.optimizer.routing(model)
    assert {name for name, route in routes.items() if route.matrices} == {n for n in routes if "_proj" in n}
    assert loss_of(model) < before
