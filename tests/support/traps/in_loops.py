"""Traps in the training loop, in what goes into a model and comes out, and in batches of tokens."""

import copy
from dataclasses import dataclass

import torch
import torch.nn as nn
import torch.nn.functional as F

from support.traps.scene import CLASSES, IGNORED, ROWS, WIDTH, Layer, Net, cross_entropy, trap

WORDS, LONGEST = 23, 21
"""No length that batches would be padded to is as short as the table of positions."""


def become(s, kind, /, **attributes):
    """Puts a model of another kind around the same layers."""
    model = kind()
    model.layers = s.model.layers
    for name, value in attributes.items():
        setattr(model, name, value)
    s.model = model
    return model


# Gradients and updates.


@trap
def accumulation(s):
    s.passes = s.chance.choice([2, 3])


@trap
def accumulation_that_grows(s):
    s.late(lambda: setattr(s, "passes", s.passes + 1))


@trap(takes="zeroing")
def gradients_zeroed_in_place(s):
    s.zero_grad = lambda: [optimizer.zero_grad(set_to_none=False) for optimizer in s.optimizers]


@trap(takes="zeroing", needs="true_grads")
def gradients_zeroed_only_sometimes(s):
    zero_grad, now = s.zero_grad, s.sometimes()
    s.zero_grad = lambda: (now() and s.step % 4 != 1) or zero_grad()


@trap(needs="true_grads")
def gradients_kept(s):
    s.on("gradients")(lambda: s.log("gradient", s.model.head.weight.grad))


@trap
def gradient_replaced(s):
    layer, now = s.add(Layer()), s.sometimes()

    @s.on("gradients")
    def replace():
        if now():
            layer.linear.weight.grad, layer.linear.bias.grad = 0.5 * layer.linear.weight.grad, None


@trap
def clipping(s):
    s.on("gradients")(lambda: s.log("norm", nn.utils.clip_grad_norm_(s.weights(), 0.5)))


@trap(breaks="true_grads")
def scaler(s):
    s.scaler = torch.amp.GradScaler(s.device, init_scale=256, growth_interval=7)
    overflowing = []
    s.late(lambda: overflowing.append(True), overflowing.clear)
    s.on("loss")(lambda *_: s.model.head.bias.sum() * torch.inf if overflowing else None)


@trap(breaks="new_groups")
def scheduler(s):
    schedulers = torch.optim.lr_scheduler
    make = s.chance.choice(
        [
            lambda optimizer: schedulers.StepLR(optimizer, 25, 0.3),
            lambda optimizer: schedulers.CosineAnnealingLR(optimizer, 40),
            lambda optimizer: schedulers.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 30)),
        ]
    )
    s.on("start")(lambda: s.schedulers.extend(map(make, s.optimizers)))


@trap
def settings_of_the_optimizer(s):
    key, first = s.chance.choice(["lr", "weight_decay", "momentum"]), {}

    def assign(value):
        # The first value comes before the optimizers do.
        for optimizer in getattr(s, "optimizers", []):
            for group in optimizer.param_groups:
                if key != "momentum":
                    group[key] = value * first.setdefault(key, float(group[key]) or 0.05)
                elif "betas" in group:
                    group["betas"] = (0.9 * value, 0.999)
                else:
                    group["rho" if "rho" in group else key] = 0.8 * value

    s.schedule(assign)


@trap(takes="optimizers")
def two_optimizers(s):
    def make():
        head = set(s.model.head.parameters())
        rest = [weight for weight in s.weights() if weight not in head]
        return [s.optimizer_for(rest), torch.optim.RMSprop(s.model.head.parameters(), lr=0.002, eps=1e-2)]

    s.make_optimizers = make


@trap(takes="optimizers", breaks="new_groups")
def new_optimizer(s):
    s.late(lambda: setattr(s, "optimizers", [torch.optim.Adam(s.weights(), lr=0.002, eps=1e-3)]))


@trap(takes="optimizers", breaks="new_groups")
def optimizer_rolled_back(s):
    saved = {}
    s.on("step 14")(lambda: saved.update(copy.deepcopy(s.optimizers[0].state_dict())))
    s.late(
        s.chance.choice(
            [lambda: s.optimizers[0].load_state_dict(saved), lambda: s.optimizers[0].state.clear()]
        )
    )


@trap(takes="optimizers")
def hook_on_the_optimizer(s):
    s.late(lambda: s.optimizers[0].register_step_post_hook(lambda *_: s.log("update", s.step)))


@trap(takes="update optimizers", needs="true_grads")
def update_by_hand(s):
    def update():
        for weight in s.weights():
            if weight.grad is not None:
                weight.data.add_(weight.grad, alpha=-0.05)

    s.update = update


@trap(takes="update", needs="true_grads")
def skipped_update(s):
    update, now = s.update, s.sometimes()
    s.update = lambda: now() or update()


@trap(takes="update", needs="true_grads")
def update_with_a_closure(s):
    def closure():
        loss = s.loss_on(s.batch())
        loss.backward()
        return loss

    s.update = lambda: [s.log("closure", optimizer.step(closure).detach()) for optimizer in s.optimizers]


@trap(needs="true_grads")
def sharpness_aware(s):
    @s.on("gradients")
    def look_ahead():
        moves = {weight: 0.05 * weight.grad for weight in s.weights() if weight.grad is not None}
        for weight, move in moves.items():
            weight.data.add_(move)
        s.loss_on(s.batch()).backward()
        for weight, move in moves.items():
            weight.data.sub_(move)


# Several passes.


@trap
def called_twice(s):
    s.on("loss")(lambda *_: 0.5 * s.loss_on(s.batch()))


@trap
def called_many_times_sometimes(s):
    now = s.sometimes()
    s.on("loss")(lambda *_: sum(s.loss_on(s.batch()) for _ in range(5)) / 5 if now() else None)


@trap
def pass_with_no_backward(s):
    now = s.sometimes()
    s.on("loss")(lambda *_: s.log("unused pass", s.loss_on(s.batch()).item()) if now() else None)


@trap
def pass_inside_another(s):
    """The second forward pass has its backward pass before the first does."""
    now = s.sometimes()
    s.on("loss")(lambda *_: s.backward(0.5 * s.loss_on(s.batch())) if now() else None)


@trap
def part_called_alone(s):
    layer, now = s.add(Layer()), s.sometimes()
    s.on("loss")(lambda *_: 0.2 * layer(s.randn(ROWS, WIDTH)).square().mean() if now() else None)


@trap
def penalty_on_the_weights(s):
    s.on("loss")(lambda *_: 0.01 * sum(weight.square().sum() for weight in s.model.parameters()))


@trap
def retain_graph(s):
    now = s.sometimes()

    @s.on("loss")
    def first_backward(batch, output):
        if now():
            s.scaler.scale(0.5 * s.criterion(output, batch[1])).backward(retain_graph=True)


@trap(needs="grad")
def autograd_grad(s):
    now = s.sometimes()

    @s.on("loss")
    def measure(batch, output):
        if now():
            loss = s.criterion(output, batch[1])
            s.log("grad", torch.autograd.grad(loss, s.model.head.weight, retain_graph=True)[0])


@trap(needs="grad")
def backward_into_some_weights(s):
    now = s.sometimes()

    @s.on("loss")
    def train_the_head(*_):
        if now():
            s.scaler.scale(s.loss_on(s.batch())).backward(inputs=[s.model.head.weight])


def penalise_gradients(s, now):
    @s.on("loss")
    def penalty(batch, _):
        if not now():
            return None
        x = batch[0].clone().requires_grad_()
        (gradient,) = torch.autograd.grad(s.loss_on((x, batch[1])), x, create_graph=True)
        return 5 * gradient.square().sum()


@trap(needs="grad features")
def gradient_penalty(s):
    penalise_gradients(s, lambda: True)


@trap(needs="grad features")
def lazy_gradient_penalty(s):
    penalise_gradients(s, lambda: s.step % 16 == 15)


@trap(needs="grad")
def second_derivative_of_the_usual_pass(s):
    """Nothing in the forward pass shows that this one will be differentiated twice."""
    now = s.sometimes()

    @s.on("loss")
    def penalty(batch, output):
        if not now():
            return None
        (gradient,) = torch.autograd.grad(
            s.criterion(output, batch[1]), s.model.head.weight, create_graph=True
        )
        return 0.2 * gradient.square().sum()


@trap(needs="features")
def adversarial_input(s):
    now = s.sometimes()

    @s.on("loss")
    def attack(batch, _):
        if not now():
            return None
        x = batch[0].clone().requires_grad_()
        s.backward(0.1 * s.loss_on((x, batch[1])))
        s.log("gradient of the input", x.grad)
        return 0.5 * s.loss_on((batch[0] + 0.1 * F.normalize(x.grad), batch[1]))


@trap(needs="features")
def gan(s):
    maker = s.others["maker"] = nn.Sequential(Layer(), Layer())
    optimizers, freezes = [], s.chance.choice([False, True])
    s.on("start")(lambda: optimizers.append(s.optimizer_for(maker.parameters())))
    s.on("loss")(lambda batch, _: 0.3 * s.loss_on((maker(s.randn(*batch[0].shape)).detach(), batch[1])))

    @s.on("updated")
    def train_the_maker():
        x, labels = s.batch()
        frozen = [weight for weight in s.model.parameters() if freezes and weight.requires_grad]
        for weight in frozen:
            weight.requires_grad_(False)
        optimizers[0].zero_grad()
        s.loss_on((maker(x), labels)).backward()
        optimizers[0].step()
        for weight in frozen:
            weight.requires_grad_(True)


def evaluate_under(s, context, switches_mode):
    @s.on("updated")
    def evaluate():
        if s.step % 9 == 8:
            s.model.train(not switches_mode)
            with context():
                for _ in range(5):
                    s.log("evaluation", s.call(s.model, s.batch()[0]))
            s.model.train()


@trap
def evaluation(s):
    evaluate_under(s, torch.no_grad, switches_mode=True)


@trap
def evaluation_in_inference_mode(s):
    evaluate_under(s, torch.inference_mode, switches_mode=True)


@trap
def evaluation_in_training_mode(s):
    evaluate_under(s, torch.no_grad, switches_mode=False)


@trap(needs="grad")
def left_in_eval_mode(s):
    s.add(nn.Dropout(0.2))
    s.late(lambda: s.model.eval())


@trap
def autocast_for_one_call(s):
    layer = s.add(nn.Linear(WIDTH, WIDTH))

    @s.late
    def evaluate():
        with torch.no_grad():
            for enabled in (False,) * 5 + (True, False):
                with torch.autocast(s.device, torch.bfloat16, enabled=enabled):
                    s.log("dtype", str(layer(s.randn(ROWS, WIDTH)).dtype))


# Inputs and outputs.


@dataclass
class Outputs:
    logits: torch.Tensor
    extra: torch.Tensor


class TwoHeads(Net):
    def forward(self, x):
        features = self.layers(x)
        logits, extra = self.head(features), self.second(features)
        if self.kind == "dict":
            return {
                "logits": logits,
                "extra": extra,
                "best": logits.argmax(1),
                "rows": len(x),
                "nothing": None,
            }
        return Outputs(logits, extra) if self.kind == "dataclass" else (logits, [extra])


class WithArguments(Net):
    def forward(self, x, gain=1.0, *, options=None):
        return super().forward(gain * x) * (options["gain"] if options else 1)


class ChangingItsInput(Net):
    def forward(self, x):
        return super().forward(x.mul_(0.7))


class ReturningWhatItHolds(Net):
    def forward(self, x):
        logits = super().forward(x)
        return logits, logits, logits[:, :2], x, self.head.bias


class WithState(Net):
    def forward(self, x, state):
        state = torch.tanh(self.layers(x if state is None else x + state.mean(0)))
        return self.head(state), state


class Filling(Net):
    def forward(self, x, found):
        found["features"] = self.layers(x)
        return self.head(found["features"])


def two_heads(s, uses_the_second):
    kind = s.chance.choice(["tuple", "dict", "dataclass"])
    become(s, TwoHeads, kind=kind, second=nn.Linear(WIDTH, 3))

    def call(model, x):
        output = model(x)
        if kind == "dict":
            s.log("plain outputs", [output["rows"], output["nothing"], output["best"].dtype])
            logits, extra = output["logits"], output["extra"]
        else:
            logits, extra = (
                (output.logits, output.extra) if kind == "dataclass" else (output[0], output[1][0])
            )
        return logits + extra.sum(1, keepdim=True) * logits.tanh() if uses_the_second() else logits

    s.call = call


@trap(takes="model")
def unused_output(s):
    two_heads(s, lambda: False)


@trap(takes="model")
def output_used_sometimes(s):
    two_heads(s, s.sometimes())


@trap(takes="model")
def scheduled_argument(s):
    become(s, WithArguments)
    options, by_position = {}, s.chance.choice([True, False])
    s.schedule(lambda value: options.update(gain=value))
    s.call = lambda model, x: model(x, options["gain"]) if by_position else model(x, options=options)


@trap(takes="model", breaks="features")
def input_changed_by_the_model(s):
    become(s, ChangingItsInput)
    s.on("loss")(lambda batch, _: s.log("input", batch[0].clone()))
    call = s.call
    # An input that is used again would change under the backward pass that needs it.
    s.call = lambda model, x: call(model, x if model is s.model else x.clone())


@trap(takes="model")
def outputs_that_alias(s):
    become(s, ReturningWhatItHolds)

    def call(model, x):
        logits, again, corner, same_x, bias = model(x)
        s.log("aliases", [again is logits, same_x is x, bias is model.head.bias])
        logits.mul_(0.9)
        return again + 0.3 * corner.sum(1, keepdim=True).tanh() * bias

    s.call = call


@trap(takes="model")
def state_carried_over(s):
    become(s, WithState)
    carried = [None]
    s.late(lambda: carried.__setitem__(0, None))

    def call(model, x):
        logits, state = model(x, carried[0])
        if torch.is_grad_enabled():
            carried[0] = state.detach()
        return logits

    s.call = call


@trap(takes="model")
def argument_filled_by_the_model(s):
    become(s, Filling)

    def call(model, x):
        found = {}
        return model(x, found) + 0.3 * found["features"][:, :CLASSES]

    s.call = call


@trap
def outputs_kept(s):
    s.on("loss")(lambda _, output: s.log("output", output.detach()))


@trap
def output_changed_in_place(s):
    @s.on("built")
    def divide():
        call = s.call
        s.call = lambda model, inputs: call(model, inputs).div_(1.5)


@trap
def hook_on_the_output(s):
    now = s.sometimes()

    @s.on("loss")
    def hook(_, output):
        if now():
            output.register_hook(lambda gradient: 0.5 * gradient)


@trap(takes="batches rows", needs="features")
def one_input_tensor_filled_again(s):
    batch, held = s.batch, torch.zeros(ROWS, WIDTH, device=s.device)

    def fill():
        x, labels = batch()
        return held.copy_(x), labels

    s.on("step")(lambda: setattr(s, "batch", fill))
    s.on("loss")(lambda *_: setattr(s, "batch", batch))


@trap(takes="batches", needs="features")
def strided_input(s):
    batch, now = s.batch, s.sometimes()

    def strided():
        x, labels = batch()
        return x.t().contiguous().t() if now() else x, labels

    s.batch = strided


@trap(takes="rows")
def short_last_batch(s):
    s.rows = lambda: 5 if s.step % 7 == 6 else ROWS


@trap(takes="rows")
def varying_batch_size(s):
    chance, sizes = s.chance, s.chance.choice([[6, 8], range(4, 13)])
    s.rows = lambda: chance.choice(sizes)


# Batches of tokens.


class Reader(Net):
    """A small transformer, with the names of arguments that Hugging Face's models have."""

    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

    def read(self, input_ids, attention_mask):
        rows, length = input_ids.shape
        places = torch.arange(length, device=input_ids.device)
        x = self.drop(0.5 * (self.words(input_ids) + self.positions(places)))
        allowed = attention_mask.bool()[:, None, None, :] | (places[:, None] == places)
        if self.causal:
            allowed = allowed & (places[:, None] >= places)
        q, k, v = self.qkv(x).view(rows, length, 3, 2, WIDTH // 2).permute(2, 0, 3, 1, 4)
        return x + F.scaled_dot_product_attention(q, k, v, allowed).transpose(1, 2).flatten(2)

    def forward(self, input_ids, attention_mask, labels=None):
        x = self.layers(self.read(input_ids, attention_mask))
        if self.pooling == "masked mean":
            x = (x * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)
        elif self.pooling:
            x = x.mean(1) if self.pooling == "mean" else x[:, -1]
        logits = self.head(x)
        if labels is None:
            return logits
        # As a router's loss does, the second term counts the padding too.
        return {"loss": cross_entropy(logits, labels) + self.balance * x.square().mean(), "logits": logits}


class LibraryReader(Reader):
    def read(self, input_ids, attention_mask):
        return 0.5 * self.library(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def tokens(s, kind=Reader, *, left=False, pooling=None, causal=True, rate=0.0, **attributes):
    become(s, kind, causal=causal, pooling=pooling, drop=nn.Dropout(rate), **attributes)
    # With few lengths, each comes often enough to be replayed even where padding is ruled out.
    chance, lengths = s.chance, s.chance.choice([[13, LONGEST], range(9, LONGEST + 1)])

    def batch():
        rows, length = s.rows(), chance.choice(lengths)
        real = s.randint(3, length + 1, rows, 1)
        real[0] = length
        mask = (torch.arange(length, device=s.device) < real).long()
        mask = mask.flip(1) if left else mask
        ids = s.randint(1, WORDS, rows, length) * mask
        labels = ids.sum(1) % CLASSES if pooling else (ids % CLASSES).masked_fill(mask == 0, IGNORED)
        return {"input_ids": ids, "attention_mask": mask}, labels

    s.batch, s.call = batch, lambda model, inputs: model(**inputs)


token_trap = trap(takes="model", breaks="features grad")


@token_trap
def causal_tokens(s):
    tokens(s)


@token_trap
def tokens_with_dropout(s):
    tokens(s, rate=0.2)


@token_trap
def left_padding(s):
    tokens(s, left=True, pooling=s.chance.choice([None, "last"]))


@token_trap
def encoder(s):
    tokens(s, causal=False, pooling=s.chance.choice([None, "masked mean"]))


@token_trap
def pooling_over_the_padding(s):
    tokens(s, causal=s.chance.choice([True, False]), pooling=s.chance.choice(["mean", "last"]))


@token_trap
def mask_that_gets_holes(s):
    """Right padding for most of the run, and then a mask that a causal model cannot do without."""
    tokens(s)
    batch, now = s.batch, s.sometimes()

    def with_holes():
        inputs, labels = batch()
        if now() and s.step > 15:
            inputs["attention_mask"][:, :2] = 0
        return inputs, labels

    s.batch = with_holes


@token_trap
def padding_that_comes_to_count(s):
    """The outputs at padded places are ignored for most of the run, and then read."""
    tokens(s)
    reading = []
    s.late(lambda: reading.append(True))
    s.on("loss")(lambda _, output: 0.3 * output.square().mean() if reading else None)


@token_trap
def loss_inside_the_model(s):
    tokens(s, balance=s.chance.choice([0.0, 0.1]))
    batch = s.batch

    def with_labels():
        inputs, labels = batch()
        return inputs | {"labels": labels}, labels

    s.batch, s.call = with_labels, lambda model, inputs: model(**inputs)["loss"].clone()
    s.criterion = lambda loss, _: loss


def from_the_library(s, name, left=False, pooling=None, **settings):
    import transformers

    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    words = {"vocab_size": WORDS, "bos_token_id": 1, "eos_token_id": 1, "max_position_embeddings": LONGEST}
    config = transformers.AutoConfig.for_model(
        name, use_cache=False, initializer_range=0.3, **sizes, **words, **settings
    )
    library = transformers.AutoModel.from_config(config)
    if s.chance.random() < 0.5:
        library.gradient_checkpointing_enable({"use_reentrant": s.chance.random() < 0.5})
    tokens(s, LibraryReader, left=left, pooling=pooling, library=library)


library_trap = trap(takes="model", breaks="features grad copies")


@library_trap
def llama(s):
    from_the_library(s, "llama", left=s.chance.random() < 0.3)


@library_trap
def gpt2(s):
    rate = s.chance.choice([0.0, 0.1])
    from_the_library(s, "gpt2", resid_pdrop=rate, embd_pdrop=rate, attn_pdrop=rate)


@library_trap
def bert(s):
    from_the_library(
        s, "bert", pooling="masked mean", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
