"""What is known of torch's calls by their names, which is all that may be done to tokens."""

from ..functions import words

CASTS = words("to float double half bfloat16 type type_as")
LAYOUTS = words("""view reshape transpose permute contiguous unsqueeze squeeze expand flatten
unflatten getitem split chunk unbind narrow repeat_interleave mT T t swapaxes movedim clone
view_as reshape_as expand_as repeat split_with_sizes""")
# An activation may be spelled in these.
POINTWISE = words("""add sub rsub mul div neg pow square sqrt rsqrt exp tanh sigmoid erf softplus
gelu relu silu mish leaky_relu elu hardswish""")
ELEMENTWISE = POINTWISE | words("""abs log log1p log2 expm1 sin cos reciprocal rdiv rpow sign floor
ceil round floordiv floor_divide remainder mod clamp clip clamp_min clamp_max maximum minimum min
max where masked_fill gt ge lt le eq ne invert and or logical_and logical_or logical_not isinf
nan_to_num log_sigmoid hardtanh hardsigmoid relu6 selu celu lerp addcmul long int bool detach
zeros_like ones_like full_like look_up""")
# These work along one axis, and this is the place of its argument.
ALONG_AN_AXIS = dict.fromkeys(
    words("""softmax log_softmax sum mean prod amax amin max min argmax logsumexp var std cumsum
    sort argsort gather scatter scatter_add glu cat stack"""),
    1,
) | dict.fromkeys(words("topk norm normalize linalg_norm linalg_vector_norm take_along_dim"), 2)
LAST_AXIS_BY_DEFAULT = words("topk sort argsort glu")
ROW_WISE = ELEMENTWISE | CASTS | frozenset(ALONG_AN_AXIS) | {"dropout"}
OF_TOKENS = LAYOUTS | ROW_WISE
OF_TOKENS |= words("""linear addmm layer_norm rms_norm batch_norm any matmul baddbmm
scaled_dot_product_attention view_as_complex view_as_real new_empty copy setitem""")
RENAMED = {
    **dict.fromkeys(("truediv", "itruediv", "idiv"), "div"),
    **dict.fromkeys(("radd", "iadd"), "add"),
    **dict.fromkeys(("rmul", "imul"), "mul"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    "isub": "sub",
    "rtruediv": "rdiv",
    "bmm": "matmul",
}
