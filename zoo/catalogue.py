"""Real architectures, randomly initialised and small. Each library is imported only when its model is built."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch


@dataclass(frozen=True)
class Case:
    """`make` gives the model and its inputs: a list, or a dict of keywords."""

    make: Callable
    step: Callable | None = None  # a loop of the library's own, in place of one forward and backward
    has_backward: bool = True
    method: str = "forward"  # where a layer does its work

    def build(self):
        torch.manual_seed(0)
        return self.make()


def images(size, batch=2):
    return torch.rand(batch, 3, size, size)


def classifier(name, size=32, **options):
    import torchvision

    return torchvision.models.get_model(name, num_classes=10, **options), [images(size, 4)]


def torchvision_vit():
    import torchvision

    model = torchvision.models.VisionTransformer(32, 8, 2, 2, 32, 64, dropout=0.1, num_classes=10)
    torch.nn.init.normal_(model.heads.head.weight)  # it starts at zero, which would hide every layer
    return model, [images(32)]


def torchvision_swin():
    import torchvision

    return torchvision.models.SwinTransformer([4, 4], 16, [2, 2], [2, 4], [4, 4], num_classes=10), [images(32)]


def segmenter(name, **options):
    import torchvision

    return torchvision.models.get_model(name, weights_backbone=None, num_classes=4, **options), [images(48)]


def detector(kind, train):
    from torchvision import models, ops
    from torchvision.models.detection import mask_rcnn
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    backbone = models.mobilenet_v3_small().features[:4]
    backbone.out_channels = 24
    anchors = AnchorGenerator(((16, 32),), ((0.5, 1.0) if kind != "FCOS" else (1.0,),))
    options = {"num_classes": 3, "min_size": 48, "max_size": 64}
    if kind.endswith("RCNN"):
        options |= {"rpn_anchor_generator": anchors, "box_roi_pool": ops.MultiScaleRoIAlign(["0"], 3, 2)}
        options |= {"box_batch_size_per_image": 8, "box_detections_per_img": 8, "rpn_post_nms_top_n_test": 16}
    else:
        options |= {"anchor_generator": anchors if kind != "FCOS" else AnchorGenerator(((8,),), ((1.0,),))}
    if kind == "MaskRCNN":
        options["mask_roi_pool"] = ops.MultiScaleRoIAlign(["0"], 4, 2)
        options["mask_head"] = mask_rcnn.MaskRCNNHeads(24, (16, 256), 1)
    if kind == "FCOS":
        backbone.append(torch.nn.Conv2d(24, 32, 1))  # its heads normalise in 32 groups
        backbone.out_channels = 32
    model = getattr(models.detection, kind)(backbone, **options).train(train)
    backbone.train()  # untrained running statistics would shrink every feature to nothing
    pictures = [torch.rand(3, 48, 64), torch.rand(3, 56, 48)]
    targets = [
        {
            "boxes": torch.tensor([[4.0, 6, 30, 36], [16, 12, 44, 40]]),
            "labels": torch.tensor([1, 2]),
            "masks": (torch.rand(2, *picture.shape[1:]) > 0.5).to(torch.uint8),
        }
        for picture in pictures
    ]
    return model, [pictures, targets] if train else [pictures]


def from_timm(name, size=32, **options):
    import timm

    return timm.create_model(name, num_classes=10, **options), [images(size)]


def mixer():
    from timm.models import MlpMixer

    model = MlpMixer(num_classes=10, img_size=32, patch_size=8, num_blocks=2, embed_dim=32)
    torch.nn.init.normal_(model.head.weight)  # it starts at zero, which would hide every layer
    return model, [images(32)]


def transformer(architecture, **config):
    import transformers

    kind = getattr(transformers, architecture)
    return kind(kind.config_class(**config))


def tokens(length=12):
    return torch.randint(3, 96, (2, length))


def padded_text():
    ids, mask = tokens(), torch.ones(2, 12, dtype=torch.long)
    mask[1, 9:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


WORDS = {"vocab_size": 96, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
BLOCKS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}


def gpt2():
    model = transformer("GPT2LMHeadModel", n_embd=32, n_layer=2, n_head=4, n_positions=32, **WORDS)
    return model, {**padded_text(), "use_cache": True}


def gpt2_with_a_filled_cache():
    model = gpt2()[0].eval()
    with torch.no_grad():
        cache = model(tokens(), use_cache=True).past_key_values
    return model, {"input_ids": tokens(3), "past_key_values": cache, "use_cache": True}


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    model = transformer("T5ForConditionalGeneration", vocab_size=96, decoder_start_token_id=0, **sizes)
    return model, {**padded_text(), "labels": tokens(6)}


def prompted(make):
    return make()[0].eval(), [tokens(5)]


def generate(model, prompt, **options):
    out = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=4,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )
    return out.sequences, out.logits


def whisper():
    sides = {"layers": 2, "attention_heads": 4, "ffn_dim": 64}
    sizes = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sides.items()}
    sizes |= {"d_model": 32, "num_mel_bins": 16, "max_source_positions": 20, "max_target_positions": 16}
    model = transformer(
        "WhisperForConditionalGeneration", decoder_start_token_id=1, apply_spec_augment=True, **sizes, **WORDS
    )
    return model, {"input_features": torch.randn(2, 16, 40), "labels": tokens(6)}


def checkpointed_llama():
    model = transformer("LlamaForCausalLM", num_key_value_heads=2, use_cache=False, **BLOCKS, **WORDS)
    model.gradient_checkpointing_enable()
    return model, padded_text()


def mixtral():
    return transformer(
        "MixtralForCausalLM", num_key_value_heads=2, num_local_experts=4, **BLOCKS, **WORDS
    ), padded_text()


def huggingface_vit():
    model = transformer("ViTForImageClassification", image_size=32, patch_size=8, **BLOCKS)
    return model, {"pixel_values": images(32), "labels": torch.tensor([0, 1])}


def graph_net(name, **options):
    from torch_geometric.nn import models

    model = getattr(models, name)(8, 16, num_layers=2, out_channels=8, dropout=0.1, **options)
    return model, [torch.randn(40, 8), torch.randint(40, (2, 160))]


def graph_unet():
    from torch_geometric.nn.models import GraphUNet

    return GraphUNet(8, 16, 8, depth=2), [torch.randn(40, 8), torch.randint(40, (2, 160))]


def victim():
    model, (batch,) = classifier("squeezenet1_1")
    return model.eval(), [batch, torch.arange(4)]


def pgd(model, batch, labels):
    import torchattacks

    # The L2 form: the sign that the L-infinity form takes would erase a last-bit fault.
    return torchattacks.PGDL2(model, eps=1.0, alpha=0.5, steps=3)(batch, labels)


def pgd_with_scores(model, batch, labels):
    import torchattacks

    adversarial = torchattacks.PGD(model, steps=3)(batch, labels).requires_grad_()
    scores = model(adversarial)
    return adversarial, scores, torch.autograd.grad(scores.square().sum(), adversarial)


def factorization():
    from torchnmf.nmf import NMF

    return NMF((24, 32), rank=4), [torch.rand(24, 32)]


def fit(model, matrix):
    model.fit(matrix, beta=1.5, max_iter=10)
    return model.W, model.H


CASES = {
    "resnet18": Case(partial(classifier, "resnet18")),
    "mobilenet_v3_small": Case(partial(classifier, "mobilenet_v3_small")),
    "shufflenet_v2": Case(partial(classifier, "shufflenet_v2_x0_5")),
    "squeezenet": Case(partial(classifier, "squeezenet1_1")),
    "torchvision_vit": Case(torchvision_vit),
    "torchvision_swin": Case(torchvision_swin),
    "lraspp": Case(partial(segmenter, "lraspp_mobilenet_v3_large")),
    "deeplabv3": Case(partial(segmenter, "deeplabv3_mobilenet_v3_large", aux_loss=True)),
    "faster_rcnn_training": Case(partial(detector, "FasterRCNN", train=True)),
    "faster_rcnn_inference": Case(partial(detector, "FasterRCNN", train=False)),
    "mask_rcnn": Case(partial(detector, "MaskRCNN", train=True)),
    "retinanet": Case(partial(detector, "RetinaNet", train=True)),
    "fcos": Case(partial(detector, "FCOS", train=True)),
    "timm_convnext": Case(partial(from_timm, "convnext_atto", depths=(1, 1, 2, 1), dims=(8, 16, 32, 64))),
    "timm_efficientnet": Case(partial(from_timm, "test_efficientnet", 64, drop_path_rate=0.1)),
    "timm_nfnet": Case(partial(from_timm, "test_nfnet", 64)),
    "timm_deit": Case(partial(from_timm, "deit_tiny_distilled_patch16_224", img_size=32, depth=2)),
    "timm_mixer": Case(mixer),
    "gpt2": Case(gpt2),
    "gpt2_filled_cache": Case(gpt2_with_a_filled_cache),
    "gpt2_generate": Case(partial(prompted, gpt2), partial(generate, do_sample=True), has_backward=False),
    "bert": Case(lambda: (transformer("BertForMaskedLM", **BLOCKS, **WORDS), padded_text())),
    "t5": Case(t5),
    "t5_beam_search": Case(partial(prompted, t5), partial(generate, num_beams=2), has_backward=False),
    "huggingface_vit": Case(huggingface_vit),
    "whisper": Case(whisper),
    "llama_checkpointed": Case(checkpointed_llama),
    "mixtral": Case(mixtral),
    "gcn": Case(partial(graph_net, "GCN", cached=True)),
    "gat": Case(partial(graph_net, "GAT", heads=2)),
    "graphsage": Case(partial(graph_net, "GraphSAGE", aggr="max", jk="lstm")),
    "gin": Case(partial(graph_net, "GIN", norm="batch_norm")),
    "graph_unet": Case(graph_unet),
    "torchattacks_pgd": Case(victim, pgd_with_scores),
    "torchattacks_pgd_l2": Case(victim, pgd),
    "torchnmf_fit": Case(factorization, fit, method="reconstruct"),
}
