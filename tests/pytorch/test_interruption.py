"""Ctrl-C can fall anywhere, also while instruments go on or come off."""

import sys

import torch
from torch import nn

from observer.stepping import Stepper
from tests.pytorch.parts import OPERATOR_STEPS, OwnCall, sgd


class Interrupter:
    """Raises at one place that it has not raised at before, among those where Python looks for signals."""

    def __init__(self):
        self.tried = set()
        self.place = None

    def __call__(self, frame, event, _):
        place = frame.f_code, frame.f_lasti, frame.f_back.f_code, frame.f_back.f_lasti
        # Python drops what is raised while it disposes of a generator.
        if event in ("call", "c_return") and place not in self.tried and frame.f_code.co_name != "<genexpr>":
            self.tried.add(place)
            self.place = frame.f_code
            raise KeyboardInterrupt


def traces_on(model, optimizer):
    hooks = (optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks)
    patched = (torch.autograd._engine_run_backward, torch.amp.GradScaler.step, torch.amp.GradScaler.scale)
    return [list(vars(module)) for module in model.modules()], list(map(len, hooks)), patched


def test_nothing_stays_on_the_model_wherever_ctrl_c_falls(recorded):
    model = nn.Sequential(nn.Linear(8, 8), OwnCall())
    optimizer = sgd(model)
    run, _ = recorded(sampling=OPERATOR_STEPS)
    run.watch(model, optimizer)
    bare, interrupter = traces_on(model, optimizer), Interrupter()
    # Until these are under way, none of our code can act. The next step, or `close`, then does.
    too_early = {Stepper.__exit__.__code__, Stepper._stop_measuring.__code__}

    def interrupted(call, *arguments):
        interrupter.place = None
        try:
            sys.setprofile(interrupter)
            call(*arguments)
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(None)
        return False

    for _ in range(5000):
        step = run.step()
        if not interrupted(step.__enter__):
            model(torch.ones(4, 8)).sum().backward()
            optimizer.step()
            if not interrupted(step.__exit__, None, None, None):
                break
        if interrupter.place in too_early or interrupter.place is Stepper.__enter__.__code__:
            run.expect_step()
        assert traces_on(model, optimizer) == bare, interrupter.place
    assert 100 < len(interrupter.tried) < 5000
