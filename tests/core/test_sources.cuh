#pragma once

constexpr int kWidth = 64;
