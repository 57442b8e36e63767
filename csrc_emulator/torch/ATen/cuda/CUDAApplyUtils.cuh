// Extensions include this for what it includes.
#pragma once

#include <ATen/ceil_div.h>
#include <ATen/cuda/CUDAContext.h>

#include <ATen/cuda/ApplyGridUtils.cuh>
#include <ATen/cuda/Atomic.cuh>
#include <ATen/cuda/detail/IndexUtils.cuh>
