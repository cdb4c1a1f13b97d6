"""The interchangeable parts of a program on the device, as text. All of them are correct code."""

AUTOCAST = {
    "float32": "",
    "bfloat16": 'torch.autocast("cuda", torch.bfloat16, cache_enabled=CACHES)',
    "float16": 'torch.autocast("cuda", torch.float16, cache_enabled=CACHES)',
}

# The scale stays small, or it would drown a fault in the gradients. One scaler skips its first step, as most do.
SCALERS = {
    "scaler": 'scaler = torch.amp.GradScaler("cuda", init_scale=16.0)',
    "overflow": 'scaler = torch.amp.GradScaler("cuda", init_scale=2.0**24, backoff_factor=2.0**-20)',
}

OPTIMIZERS = {
    "sgd": "optimizer = torch.optim.SGD(parameters, lr=0.1)",
    "adam": "optimizer = torch.optim.Adam(parameters, lr=0.01, capturable=True)",
    "fused-adam": "optimizer = torch.optim.Adam(parameters, lr=0.01, capturable=True, fused=True)",
}

# Each is the code before the loop, and the code that takes `x` and `y` to the device.
COPIES = {
    "blocking": ("", "x, y = x.to(DEVICE), y.to(DEVICE)"),
    "pageable": ("", "x, y = x.to(DEVICE, non_blocking=True), y.to(DEVICE, non_blocking=True)"),
    "pinned": ("", "x, y = (part.pin_memory().to(DEVICE, non_blocking=True) for part in (x, y))"),
    "pinned-loader": ("", "x, y = x.to(DEVICE, non_blocking=True), y.to(DEVICE, non_blocking=True)"),
    "staged": (
        "staging, staged = torch.empty(2, 4, 8, pin_memory=True), torch.cuda.Event()",
        """
        staged.synchronize()
        staging[0], staging[1] = x, y
        x, y = staging.to(DEVICE, non_blocking=True)
        staged.record()
        """,
    ),
}

ENTRIES = {"context": "torch.cuda.stream(side)", "with": "side"}

COPY_ASIDE = """
    with ENTRY:
        $work
    torch.cuda.current_stream().wait_stream(side)
    x.record_stream(torch.cuda.current_stream())
    y.record_stream(torch.cuda.current_stream())
"""

FORWARD_ASIDE = """
    side.wait_stream(torch.cuda.current_stream())
    with ENTRY:
        $work
    torch.cuda.current_stream().wait_stream(side)
"""

# In each, tensors on the device are freed while the exception unwinds.
CAUGHT = {
    "key": """
        try:
            x = (x * 2) + dict(scale=1)["offset"]
        except KeyError:
            x = x * 1.1
    """,
    "memory": """
        try:
            x = (x * 2) + torch.zeros(2**44, device=DEVICE).sum()
        except torch.OutOfMemoryError:
            torch.cuda.empty_cache()
    """,
    "shape": """
        try:
            x = (x * 2) @ (y + 1)
        except RuntimeError:
            x = x * 1.1
    """,
    "exhausted": """
        try:
            x = (x * 2) + next(iter([]))
        except StopIteration:
            x = x * 1.1
    """,
}

# Each is the code before the loop, and the code that gives `loss` for a batch.
GRAPHS = {
    "filter": (
        """
        def smooth(x):
            $site
            return x.tanh()

        rough = torch.zeros(4, 8, device=DEVICE)
        smooth(rough)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            smoothed = smooth(rough)
        """,
        """
        rough.copy_(x)
        graph.replay()
        loss = learn(smoothed.clone(), y)
        """,
    ),
    "callable": (
        """
        sample = torch.ones(4, 8, device=DEVICE)
        $graphed
        """,
        "loss = learn(x, y)",
    ),
    "step": (
        """
        fixed_x, fixed_y = rows[:4].to(DEVICE), targets[:4].to(DEVICE)
        warming = torch.cuda.Stream()
        warming.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(warming):
            learn(fixed_x, fixed_y)
        torch.cuda.current_stream().wait_stream(warming)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            loss = learn(fixed_x, fixed_y)
        """,
        """
        fixed_x.copy_(x)
        fixed_y.copy_(y)
        graph.replay()
        """,
    ),
}

# The wrapper takes the replaced `forward`, so the model itself can still be copied and saved.
GRAPHED = "graphed = torch.cuda.make_graphed_callables(nn.Sequential(model), (sample,), allow_unused_input=True)"

LOSS_READS = {
    "item": "print(step, loss.item())",
    "event": """
        landed = loss.to("cpu", non_blocking=True)
        torch.cuda.current_stream().record_event().synchronize()
        print(step, landed.item())
    """,
    "polled": """
        landed = loss.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event()
        while not copied.query():
            time.sleep(0.001)
        print(step, landed.item())
    """,
}
