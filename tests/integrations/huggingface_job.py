"""A tiny GPT-2 under the Hugging Face Trainer, whose evaluations follow a script."""

import os
import signal
import sys

import torch
import transformers

from observer import Objective
from observer.integrations.huggingface import ObserverCallback

# Highest after 8 steps. No later value beats it.
SCORES = {0: 0, 4: 2, 8: 9, 12: 5, 16: 4}


class Halt(transformers.TrainerCallback):
    def __init__(self, step, how):
        self.step, self.how = step, how

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.step:
            self.how()


def build(directory, callbacks, *, datasets=None, **settings):
    transformers.set_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    examples = [{"input_ids": row, "labels": row} for row in torch.randint(32, (30, 8))]
    every = {"logging_steps": 2, "eval_strategy": "steps", "eval_steps": 4, "save_steps": 4}
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
    usual = {"max_steps": 16, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    arguments = transformers.TrainingArguments(
        directory, **{"metric_for_best_model": "score", **every, **quiet, **usual, **settings}
    )

    def compute_metrics(_):
        step = trainer.state.global_step
        # Other ranks keep improving, and would never stop by themselves.
        return {"score": SCORES.get(step, 1) if arguments.process_index == 0 else step}

    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=examples,
        eval_dataset=examples[:4] if datasets is None else dict.fromkeys(datasets, examples[:4]),
        compute_metrics=compute_metrics,
        callbacks=callbacks,
    )
    return trainer


if __name__ == "__main__":
    task, directory = sys.argv[1:]
    if task == "killed":
        callback = ObserverCallback("job")
        kill = Halt(14, lambda: (callback.run.flush(), os.kill(os.getpid(), signal.SIGKILL)))
        build(directory, [callback, kill]).train()
    else:
        callback = ObserverCallback("job", objective=Objective("eval_score", "max", patience=2))
        trainer = build(directory, [callback], max_steps=100, ddp_backend="gloo")
        if trainer.is_world_process_zero():
            trainer.log({"parameters": trainer.model.num_parameters()})
        else:
            # The gradients stay finite, so the other rank never sees it.
            compute_loss = trainer.compute_loss
            trainer.compute_loss = lambda model, *args, **kwargs: (
                compute_loss(model, *args, **kwargs) + torch.nan
                if model.training and trainer.state.global_step == 5
                else compute_loss(model, *args, **kwargs)
            )
        trainer.train()
        torch.distributed.destroy_process_group()
