"""The steps that random programs are made of. `programs.Blanks` fills in what is in braces."""


def steps(text):
    return [step.strip() for line in text.strip().splitlines() for step in line.split(" | ")]


VIEWS = steps("""
    {x}.transpose({dim}, {dim2}) | {x}.permute({order}) | {x}.mT | {x}.mH | {x}.movedim({dim}, 0)
    {x}.select({dim}, {index}) | {x}[{slices}] | {x}[{slices}] | {x}.narrow({dim}, {index}, 1)
    {x}.view({shape}) | {x}.view(-1) | {x}.unsqueeze({dim}) | {x}.squeeze() | {x}.squeeze({dim})
    {x}.expand(2, *{x}.shape) | {x}.unsqueeze(-1).expand(*{x}.shape, 3) | {x}.unbind({dim})[{index}]
    {x}.chunk(2, {dim})[-1] | {x}.split(2, {dim})[0] | {x}.tensor_split(3, {dim})[1]
    {x}.diagonal(0, {dim}, {dim2}) | {x}.diagonal(1, {dim}, {dim2}) | {x}.unfold({dim}, 2, 1)
    {x}.unfold({dim}, 2, 2) | {x}.unflatten({dim}, (2, -1)) | {x}.detach() | {x}[None, ..., None]
    torch._neg_view({x}) | torch.view_as_complex({x})
""")

COMPLEX_VIEWS = steps("""
    {x}.conj() | {x}.conj() | {x}.real | {x}.imag | {x}.conj().imag | torch.view_as_real({x})
    {x}.mH | {x}.detach().view(torch.float64)
""")

# Whether these copy depends on strides or placements, so nothing writes to what they may alias.
VIEWS_OR_COPIES = steps("""
    {x}.reshape({shape}) | {x}.reshape({shape}) | {x}.flatten() | {x}.flatten({dim})
    {x}.contiguous() | {x}.mT.reshape({shape}) | {x}.resolve_conj() | {x}.resolve_neg()
    {x}.conj_physical() | {x}.contiguous(memory_format=torch.channels_last)
    redistribute({x}, {placements}) | redistribute({x}, {placements})
    redistribute({x}, {placements}) | on_shards(lambda t: t, {x}, {placements})
    on_shards(torch.conj, {x}, {placements})
    torch.view_as_complex(torch.stack([{x}, {same}], -1).contiguous())
    {x}.clone(memory_format=torch.contiguous_format).as_strided((2, 2), (1, 2), 1)
""")

POINTWISE = steps("""
    {x} + {y} | {y} - {x} | {x} * {y} | {y} * {x} | {x} / (2 + {y}.abs().square()) | -{x}
    {x} * 0.5 | {x} + 1 | {x}.sin() | {x}.tanh() | {x}.square() | {x}.sigmoid() | F.silu({x})
    F.gelu({x}) | {x}.clone() | {x}.float().double() | {x}.to(torch.complex128) * 1j
    torch.complex({x}, {same}) | torch.where({mask}, {x}, {y}) | {x}.masked_fill({mask}, 2)
    torch.addcmul({x}, {y}, {same}) | torch.lerp({x}, {same}, 0.3) | {x} * {x}.conj()
    torch.polar({x}.square() + 1, {same}) | torch.zeros_like({x}) + {y}
    {x}.new_ones({x}.shape) * {x} | torch._foreach_mul([{x}, {y}], 2)[0]
    torch._foreach_add([{x}, {x}], [{same}, {x}])[0] | on_shards(torch.sin, {x}, {placements})
    gathered({x})
""")

REDUCTIONS = steps("""
    {x}.sum() | {x}.sum({dim}, {keep}) | {x}.sum(({dim}, {dim2})) | {x}.mean()
    {x}.mean({dim}, {keep}) | {x}.var({dim}, keepdim={keep}) | {x}.logsumexp({dim}, {keep})
    {x}.cumsum({dim}) | {x}.logcumsumexp({dim}) | F.mse_loss({x}, {same})
    F.smooth_l1_loss({x}, {same}, reduction='sum') | {x}.trace() | {x}.nansum({dim})
""")

PRODUCTS = steps("""
    {x} @ {matrix} | {x} @ {x}.mH | {x}.mT @ {same} | {x} @ {features} | F.linear({x}, {matrix}.t())
    F.linear({x}, {square}, {features}) | torch.addmm({same}, {x}, {square})
    torch.vdot({x}, {same}) | torch.outer({x}, {same}) | torch.baddbmm({x}, {x}, {x}.mT @ {same})
    torch.einsum('...i,...i->...', {x}, {same}) | torch.linalg.vecdot({x}, {same}, dim={dim})
""")

LAYERS = steps("""
    {x}.softmax({dim}) | {x}.log_softmax({dim}) | F.layer_norm({x}, {x}.shape[-1:])
    F.layer_norm({x}, {x}.shape[-1:], {features}, {features2}) | F.layer_norm({x}, {x}.shape[-2:])
    F.layer_norm({x}, {x}.shape[-1:], {features})
    F.rms_norm({x}, {x}.shape[-1:], {features}, 1e-3) | F.group_norm({x}, 1)
    F.batch_norm({x}, None, None, training=True) | F.glu({x}, {dim})
    F.cross_entropy({x}, {classes}) | F.nll_loss({x}, {classes}, reduction='none')
    F.scaled_dot_product_attention(*{x}.unsqueeze(0).chunk(3, -1))
    F.scaled_dot_product_attention({x}, {same}, {x}) | F.conv1d({x}, {filters}, padding=1)
    F.conv2d({x}, {filters}[:, :1, None].expand(-1, {x}.size(-3), 2, 2)) | F.instance_norm({x})
    F.avg_pool2d({x}, 2) | F.embedding({rows}, {x}.movedim({dim}, 0))
""")

INDEXING = steps("""
    {x}.index_select({dim}, {rows}) | {x}.movedim({dim}, 0)[{rows}] | {x}[{mask}]
    {x}.gather({dim}, {indices}) | {x}.scatter_add({dim}, {indices}, {same})
    {x}.index_fill({dim}, {rows}, 2) | {x}.index_add({dim}, {rows}, {x}.index_select({dim}, {rows}))
    torch.cat([{x}, {same}], {dim}) | torch.cat([{x}, {x}], {dim})
    torch.stack([{same}, {x}], {dim}) | torch.cat({x}.split(2, {dim})[::-1], {dim})
    {x}.flip({dim}) | {x}.roll(1, {dim}) | {x}.tril() | F.pad({x}, (1, 2))
    F.pad({x}, (1, 0), 'replicate') | {x}.repeat(2, *[1] * {x}.ndim)
    {x}.repeat_interleave(2, {dim}) | {x}.diag_embed()
    {x}.select_scatter({x}.sum({dim}), {dim}, {index})
""")

WITHOUT_RULES = steps("""
    torch.fft.fft({x}, dim={dim}) | torch.fft.rfft({x}, dim={dim}) | torch.kron({x}, {features})
    torch.linalg.solve({x} @ {x}.mH + torch.eye({x}.size(-2)), {same}) | {x}.take({rows})
    torch.linalg.cholesky({x} @ {x}.mH + torch.eye({x}.size(-2))) | torch.linalg.matrix_exp({x} / 4)
    F.interpolate({x}, scale_factor=2.0) | {x}.masked_scatter({mask}, {same}) | {x}.diff(dim={dim})
    F.pixel_shuffle({x}, 2) | {x}.index_put(({rows},), {x}[0], accumulate=True)
""")

# These jump, or their gradients do, so rounding must not be able to reach zero or break a tie.
AWAY_FROM_ZERO = steps("""
    {x}.abs() | {x}.relu() | {x}.sgn() | {x}.prod({dim}, {keep}) | torch.where({x} > 0, {x}, {y})
    {x}.norm() | torch.linalg.vector_norm({x}, 1, {dim}) | F.normalize({x}, dim={dim})
    torch._foreach_norm([{x}, {x}])[1] | {x}.cumprod({dim})
""")
WITHOUT_TIES = steps("""
    {x}.amax({dim}, {keep}) | {x}.max() | {x}.min({dim}, {keep}).values | {x}.std({dim})
    {x}.sort({dim}).values | {x}.topk(1, {dim}).values | {x}.median({dim}).values
    {x}.gather({dim}, {x}.argmax({dim}, True)) | F.max_pool2d({x}, 2)
""")

SECOND_ORDER = steps("""
    torch.autograd.grad({x}.sin(), {source}, {same}, create_graph=True)[0].clone()
""")

WRITES = steps("""
    {x}.mul_(3) | {x}.add_(1) | {x}.add_({y}) | {x}.mul_({y}) | {x}.copy_({y}) | {x}.neg_()
    {x}.zero_() | {x}.sin_() | {x}.add_({x}) | {x}.masked_fill_({mask}, 2) | {part}.mul_(3)
    {part}.fill_(2) | {part}.add_(1) | {x}[{slices}] = 2 | {x}[{mask}] = 2
    {x}.index_fill_({dim}, {rows}, 2) | {x}.scatter_add_({dim}, {indices}, {same})
    {x}.addmm_({same}, {square}) | {x}.cumsum_({dim})
    {x}.select({dim}, 0).add_({x}.select({dim}, -1)) | {x}.tril_() | torch.mul({same}, 2, out={x})
    {x}.transpose_({dim}, {dim2}) | {x}.unsqueeze_({dim}) | {x}.squeeze_() | {x}.detach().mul_(2)
    {x}[{slices}] *= 2 | {x}.index_put_(({rows},), {same}[0], accumulate=True) | {x}.div_(3)
""")

FOREACH_WRITES = steps("""
    torch._foreach_mul_([{part}, {part2}], 3) | torch._foreach_add_([{x}, {x}], 1)
    torch._foreach_add_([{part}, {x}, {part2}], [1, 2, 3]) | torch._foreach_sin_([{part}, {part2}])
    torch._foreach_add_([{x}, {target}], [{target}, {x}]) | torch._foreach_neg_([{x}, {part}])
    torch._foreach_copy_([{x}, {target}], [{same}, {x}])
    torch._foreach_addcmul_([{x}, {target}], [{same}, {x}], [{target}] * 2, torch.arange(2.0, 4))
""")
