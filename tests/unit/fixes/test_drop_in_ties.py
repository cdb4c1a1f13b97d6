import math

import pytest
import torch

from detaudit.fixes import resolve_ties


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def rasterize(scene, slots, seed, device):
    """Each pixel's nearest faces, with ties left in a random order of arrival. `scene` is [pixels, faces] of depths."""
    arrival = torch.rand(scene.shape, generator=torch.Generator().manual_seed(seed)).argsort()
    depths, order = scene.gather(1, arrival).sort(stable=True)
    faces, depths = arrival.gather(1, order)[:, :slots], depths[:, :slots]
    return faces.masked_fill(depths.isinf(), -1).to(device), depths.nan_to_num(posinf=-1).to(device)


def test_pixels_called_sure_do_not_depend_on_arrival(device):
    scene = torch.randint(12, (500, 10), generator=torch.Generator().manual_seed(0)).float()
    scene[scene > torch.arange(500)[:, None] % 12] = math.inf
    nearest = [sorted((depth, face) for face, depth in enumerate(row) if depth < math.inf) for row in scene.tolist()]
    expected = torch.tensor([([face for _, face in row] + [-1, -1])[:2] for row in nearest])
    wrong_somewhere = False
    for seed in range(4):
        faces, depths = rasterize(scene, 3, seed, device)
        (kept, _), unsure = resolve_ties(faces, depths, k=2, warn=False)
        kept, sure = kept.cpu(), ~unsure.cpu()
        assert torch.equal(kept[sure], expected[sure])
        assert sure.sum() > 300
        assert not torch.equal(faces.cpu()[sure, :2], expected[sure])
        wrong_somewhere |= not torch.equal(kept, expected)
    assert wrong_somewhere


def test_other_tensors_and_their_gradients_follow(device):
    faces = torch.tensor([[7, -1, 3, 5]], device=device)
    depths = torch.tensor([[1.0, -1.0, 1.0, 0.5]], device=device, requires_grad=True)
    weights = torch.arange(8.0, device=device).view(1, 4, 2).requires_grad_()
    kept = resolve_ties(faces, depths, weights, k=2).fragments
    assert [tensor.tolist() for tensor in kept] == [[[5, 3]], [[0.5, 1.0]], [[[6, 7], [4, 5]]]]
    (kept[1].sum() + kept[2].sum()).backward()
    assert depths.grad.tolist() == [[0, 0, 1, 1]]
    assert weights.grad.tolist() == [[[0, 0], [0, 0], [1, 1], [1, 1]]]


def test_empty_slots_come_after_every_depth_and_zeros_tie(device):
    faces = torch.tensor([-1, 9, 8, 4, 2], dtype=torch.int32, device=device)
    depths = torch.tensor([-1.0, math.inf, math.nan, -0.0, 0.0], device=device)
    assert resolve_ties(faces, depths, k=5).fragments[0].tolist() == [2, 4, 8, 9, -1]


@pytest.mark.filterwarnings("error")
def test_says_when_the_spare_slots_were_too_few():
    faces = torch.tensor([[2, 1, 0], [2, 1, 0], [2, 1, -1]])
    depths = torch.tensor([[1.0, 1.0, 1.0], [1.0, 1.0, 2.0], [1.0, 1.0, -1.0]])
    with pytest.warns(RuntimeWarning, match="at 1 of 3 pixels .* more than 3 faces a pixel"):
        assert resolve_ties(faces, depths, k=1).unsure.tolist() == [True, False, False]
    assert not resolve_ties(faces[1:], depths[1:], k=1).unsure.any()
    assert resolve_ties(faces, depths, k=3, warn=False).unsure.tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("tensors", "k", "message"),
    [
        ((torch.ones(2, 3), torch.ones(2, 3).long()), 1, "integer faces and then floating-point depths"),
        ((torch.ones(2, 3).long(), torch.ones(2, 4)), 1, r"faces \[2, 3\] and depths \[2, 4\]"),
        ((torch.ones(2, 3).long(), torch.ones(2, 3), torch.ones(3, 2)), 1, r"tensor 3 is \[3, 2\]"),
        ((torch.ones(2, 3).long(), torch.ones(2, 3)), 4, "from 1 to the 3 slots"),
        ((torch.ones(2, 3).long(), torch.ones(2, 3)), 0, "from 1 to the 3 slots"),
    ],
)
def test_bad_arguments_are_named(tensors, k, message):
    with pytest.raises((TypeError, ValueError), match=message):
        resolve_ties(*tensors, k=k)
