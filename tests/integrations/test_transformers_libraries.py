"""The trainers of TRL and sentence-transformers on two ranks, against the same trainers in one plain CPU process."""

import pytest
import torch

from accelerators import is_sharded
from support.trainers import ALONE, BATCH, MARKS, QUIET, TOKENS, UPDATES, assert_same_weights, llama, trainer_jobs

pytestmark = MARKS
WORDS = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(3, 37))]
TEXTS = [" ".join(WORDS[token] for token in row) for row in TOKENS.tolist()]


def save_tiny_models(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import BertConfig, BertModel, PreTrainedTokenizerFast, T5Config, T5ForConditionalGeneration

    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    names = {"pad_token": "<pad>", "eos_token": "</s>", "model_input_names": ["input_ids", "attention_mask"]}
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 9, "num_hidden_layers": 1, "num_attention_heads": 2}
    bert = BertModel(BertConfig(vocab_size=37, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes))
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 9, "num_layers": 1, "num_heads": 2}
    t5 = T5ForConditionalGeneration(T5Config(vocab_size=37, dropout_rate=0.0, decoder_start_token_id=0, **sizes))
    t5.generation_config.suppress_tokens = [0]  # Untrained, it would only repeat its first token.
    for name, model in {"llama": llama(), "bert": bert, "t5": t5}.items():
        model.save_pretrained(folder / name)
        PreTrainedTokenizerFast(tokenizer_object=words, **names).save_pretrained(folder / name)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    ALONE.run(save_tiny_models, folder=(folder := tmp_path_factory.mktemp("models")))
    return folder


def sft(adapt, models, options):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    data = Dataset.from_dict({"text": TEXTS})
    return adapt(SFTTrainer)(str(models / "llama"), adapt(SFTConfig)(**options), train_dataset=data)


def dpo(adapt, models, options):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    answers = [f" {text}" for text in TEXTS]
    data = Dataset.from_dict({"prompt": TEXTS[:8], "chosen": answers[8:16], "rejected": answers[16:]})
    return adapt(DPOTrainer)(str(models / "llama"), None, adapt(DPOConfig)(**options), train_dataset=data)


def grpo(adapt, models, options):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def reward(completion_ids, **_):
        return [float(sum(each)) for each in completion_ids]

    args = adapt(GRPOConfig)(num_generations=2, max_completion_length=2, **options)
    data = Dataset.from_dict({"prompt": TEXTS})
    return adapt(GRPOTrainer)(str(models / "llama"), reward, args, train_dataset=data)


def sentences(adapt, models, options):
    import sentence_transformers as library
    from datasets import Dataset
    from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator
    from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss
    from sentence_transformers.sentence_transformer.modules import Dense

    options |= {"per_device_eval_batch_size": 4}
    args = adapt(library.SentenceTransformerTrainingArguments)(**options)
    model = library.SentenceTransformer(str(models / "bert"), device="cpu")
    model.append(Dense(8, 3, init_weight=torch.arange(24.0).view(3, 8).sin(), init_bias=torch.zeros(3)))
    data = Dataset.from_dict({"first": TEXTS[:8], "second": TEXTS[8:16], "score": torch.linspace(0, 1, 8).tolist()})
    evaluator = EmbeddingSimilarityEvaluator(*(list(data[name])[:3] for name in data.column_names))
    loss = CosineSimilarityLoss(model)
    return adapt(library.SentenceTransformerTrainer)(model, args, data, data, loss, evaluator)


def seq2seq(adapt, models, options):
    from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, T5ForConditionalGeneration

    options |= {"per_device_eval_batch_size": 2}
    args = adapt(Seq2SeqTrainingArguments)(predict_with_generate=True, generation_max_length=3, **options)
    data = [{"input_ids": row, "labels": row.flip(0)} for row in TOKENS]
    return adapt(Seq2SeqTrainer)(T5ForConditionalGeneration.from_pretrained(models / "t5"), args, train_dataset=data)


def opened(name, folder):
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

    if name == "sentences":
        from sentence_transformers import SentenceTransformer

        return dict(SentenceTransformer(str(folder), device="cpu").state_dict())
    auto = AutoModelForSeq2SeqLM if name == "seq2seq" else AutoModelForCausalLM
    return dict(auto.from_pretrained(folder).state_dict())


def train(name, models, folder, world_size, checkpoint=None, **options):
    from accelerators.integrations.transformers import on_device

    steps = {"max_steps": 2, "save_steps": 1, "per_device_train_batch_size": BATCH // world_size}
    options |= QUIET | UPDATES | steps | {"output_dir": str(folder), "use_cpu": world_size == 1}
    trainer = globals()[name](on_device if world_size > 1 else lambda cls: cls, models, options)
    trainer.train(checkpoint)
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
        assert {each.device.type for each in model.parameters()} == {trainer.args.device.type}
        assert is_sharded(model) == options.get("shard", False)
    generated = trainer.predict(trainer.train_dataset[:4]).predictions.tolist() if name == "seq2seq" else None
    own = None if options.get("shard") else {key: each.cpu() for key, each in trainer.model.state_dict().items()}
    score = trainer.evaluate()["eval_pearson_cosine"] if name == "sentences" else 0
    return {"saved": opened(name, folder), "own": own, "generated": generated, "score": score}


def cases(usual):
    """Each trainer, whole and sharded, on each preset. Those that `usual` does not name run on demand."""
    for job in trainer_jobs("cpu", "gaudi3-eager", "trn1-xla", "trn2-native", "gaudi2-lazy", floor=False):
        for name in usual["trainers"]:
            for shard in (False, True)[: 1 if job.id == "gaudi2-lazy" else 2]:
                label = f"{name}{'-sharded' * shard}"
                marks = [*job.marks, *[pytest.mark.full] * (label not in usual.get(job.id, ()))]
                yield pytest.param(*job.values, name, shard, id=f"{label}-{job.id}", marks=marks)


EXACT = {
    "trainers": ("sft", "dpo", "sentences", "seq2seq"),
    "gaudi3-eager": ("sft", "dpo-sharded", "sentences-sharded", "seq2seq"),
    "trn1-xla": ("sentences",),
}


@pytest.mark.parametrize(("job", "name", "shard"), list(cases(EXACT)))
def test_it_trains_resumes_and_saves_as_one_process_does(job, name, shard, models, tmp_path):
    options = {"name": name, "models": models, "bf16": False}
    (expected,) = ALONE.run(train, folder=tmp_path / "stock", world_size=1, **options)
    for checkpoint in (None, str(tmp_path / "ours/checkpoint-1")):
        for report in job.run(
            train, folder=tmp_path / "ours", world_size=2, shard=shard, checkpoint=checkpoint, **options
        ):
            assert_same_weights(report["saved"], expected["saved"])
            assert report["generated"] == expected["generated"]
            assert report["score"] == pytest.approx(expected["score"], abs=1e-3)


DEFAULTS = {"trainers": ("sft", "dpo", "grpo"), "gaudi3-eager": ("grpo-sharded",), "trn1-xla": ("dpo",)}


@pytest.mark.parametrize(("job", "name", "shard"), list(cases(DEFAULTS)))
def test_trl_trains_with_its_default_bfloat16_and_activation_checkpointing(job, name, shard, models, tmp_path):
    """GRPO samples from each device's own generator, so no reference has the same completions."""
    first, second = job.run(train, name=name, models=models, folder=tmp_path, world_size=2, shard=shard)
    moved = [(first["saved"][key] - value).abs().max() for key, value in llama().state_dict().items()]
    assert 1e-3 < min(moved) <= max(moved) < 0.1
    if not shard:
        torch.testing.assert_close(second["own"], first["saved"], rtol=0, atol=0)
