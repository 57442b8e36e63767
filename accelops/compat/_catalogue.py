"""What the finder does for each name that a program imports. Like it, this file imports neither torch nor accelops."""

from . import _loading
from ._amending import Amendment, lazily

#: DCNv2's `_ext` is loaded under this name. It never holds its own in `sys.modules`, where others would find it.
DCNV2 = "dcn_v2_ext"
GRID_SAMPLE = "torch_utils.ops.grid_sample_gradfix"

#: For each name, the files here whose `__all__` it gets.
STAND_INS = {
    "spatial_correlation_sampler": ["_spatial_correlation_sampler"],
    "spatial_correlation_sampler.spatial_correlation_sampler": ["_spatial_correlation_sampler"],
    "spatial_correlation_sampler_backend": ["_sampler_backend"],
    "correlation_cuda": ["_correlation_cuda"],
    "resample2d_cuda": ["_resample2d_cuda"],
    "channelnorm_cuda": ["_channelnorm_cuda"],
    "alt_cuda_corr": ["_alt_cuda_corr"],
    "corr_sampler": ["_corr_sampler"],
    "softsplat": ["_softsplat"],
    "dcn.deform_conv_ext": ["_deform_conv_ext"],
    "dcn.deform_conv_cuda": ["_deform_conv_cuda"],
    DCNV2: ["_dcnv2_ext"],
    "DCNv3": ["_dcnv3"],
    "DCNv4": ["_dcnv4", "_flash_deform_attn"],
    "DCNv4.ext": ["_dcnv4", "_flash_deform_attn"],
    "DCNv4.functions": ["_dcnv4", "_flash_deform_attn"],
    "DCNv4.modules": ["_dcnv4", "_flash_deform_attn"],
    "DCNv4.functions.dcnv4_func": ["_dcnv4"],
    "DCNv4.modules.dcnv4": ["_dcnv4"],
    "DCNv4.functions.flash_deform_attn_func": ["_flash_deform_attn"],
    "DCNv4.modules.flash_deform_attn": ["_flash_deform_attn"],
    "MultiScaleDeformableAttention": ["_ms_deform_attn"],
    "groundingdino._C": ["_ms_deform_attn"],
    "adet._C": ["_ms_deform_attn"],
    "deta._C": ["_ms_deform_attn"],
    "detrex._C": ["_ms_deform_attn", "_dcnv3"],
    "dynamicconv_cuda": ["_dynamicconv_cuda"],
    "lightconv_cuda": ["_lightconv_cuda"],
    "depthwise_conv2d_implicit_gemm": ["_implicit_gemm"],
    "_depthwise_conv2d_implicit_gemm_C": ["_implicit_gemm_c"],
    "fused_act.fused_act_ext": ["_fused_act_ext"],
    "upfirdn2d.upfirdn2d_ext": ["_upfirdn2d_ext"],
    "mmcv._ext": ["_mmcv_ext"],
    "pkg_resources": ["_pkg_resources"],
}
#: These are served in any package, since a package that is copied into another one keeps the end of its name.
IN_ANY_PACKAGE = "._C", ".fused_act_ext", ".upfirdn2d_ext", ".deform_conv_ext", ".deform_conv_cuda"

#: A module whose name ends so never runs. It is the very module `accelops.conv2d_gradfix`, whose flags callers assign.
GRADFIX_COPIES = "torch_utils.ops.conv2d_gradfix", "mmcv.ops.conv2d_gradfix"

#: These modules run, and are then changed.
AMENDED = [
    Amendment("torch.utils.cpp_extension", ("load",), _loading.amend),
    Amendment("*upfirdn*", ("upfirdn2d", "UpFirDn2d"), lazily("_rosinality", "amend_upfirdn2d")),
    Amendment(
        "*fused_*act*", ("fused_leaky_relu", "FusedLeakyReLUFunction"), lazily("_rosinality", "amend_activation")
    ),
    Amendment(
        "conv2d_gradfix",
        ("conv2d", "conv_transpose2d", "no_weight_gradients", "enabled", "weight_gradients_disabled", "could_use_op"),
        lazily("_rosinality", "amend_gradfix"),
    ),
    Amendment(
        "mmcv.ops.fused_bias_leakyrelu",
        ("fused_bias_leakyrelu", "FusedBiasLeakyReLUFunction"),
        lazily("_rosinality", "amend_mmcv_activation"),
    ),
    Amendment("mmcv.ops.upfirdn2d", ("upfirdn2d", "ext_module"), lazily("_mmcv")),
    Amendment("mmcv.ops.bias_act", ("bias_act", "ext_module"), lazily("_mmcv")),
    Amendment("mmcv.ops.filtered_lrelu", ("filtered_lrelu", "ext_module"), lazily("_mmcv")),
    Amendment("deform_conv", ("DeformConvFunction",), lazily("_autograd_functions")),
    Amendment("mmcv.ops.deform_conv", ("DeformConv2dFunction",), lazily("_autograd_functions")),
    Amendment("mmcv.ops.modulated_deform_conv", ("ModulatedDeformConv2dFunction",), lazily("_autograd_functions")),
    Amendment("dcn_v2", ("_DCNv2",), lazily("_autograd_functions")),
    Amendment("resample2d", ("Resample2dFunction",), lazily("_autograd_functions")),
    Amendment("channelnorm", ("ChannelNormFunction",), lazily("_autograd_functions")),
    Amendment("archs.arch_util", ("DCNv2Pack", "torchvision"), lazily("_basicsr")),
    Amendment("archs.basicvsrpp_arch", ("BasicVSRPlusPlus", "torchvision"), lazily("_basicsr")),
    Amendment("torch_utils.ops.upfirdn2d", ("upfirdn2d",), lazily("_nvidia", "amend_upfirdn2d")),
    Amendment("torch_utils.ops.bias_act", ("bias_act", "activation_funcs"), lazily("_nvidia", "amend_bias_act")),
    Amendment("torch_utils.ops.filtered_lrelu", ("filtered_lrelu",), lazily("_nvidia", "amend_filtered_lrelu")),
    Amendment(GRID_SAMPLE, ("grid_sample", "enabled"), lazily("_grid_sample")),
]
