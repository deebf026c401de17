func.func @main(
    %v0: tensor<64x64xf32>, // hidden
    %v1: tensor<1xi32>, // picks
    %v17: tensor<64xbf16>, // model.norm.weight
    %v21: tensor<64x64x8x1xbf16> // model.embed_tokens.weight
) -> (tensor<1x512xf32>) {
  %v2 = "stablehlo.gather"(%v0, %v1) {dimension_numbers = #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>, slice_sizes = array<i64: 1, 64>} : (tensor<64x64xf32>, tensor<1xi32>) -> tensor<1x64xf32>
  %v3 = stablehlo.multiply %v2, %v2 : tensor<1x64xf32>
  %v4 = stablehlo.constant dense<0x00000000> : tensor<f32>
  %v5 = stablehlo.reduce(%v3 init: %v4) applies stablehlo.add across dimensions = [1] : (tensor<1x64xf32>, tensor<f32>) -> tensor<1xf32>
  %v6 = stablehlo.reshape %v5 : (tensor<1xf32>) -> tensor<1x1xf32>
  %v7 = stablehlo.constant dense<0x42800000> : tensor<f32>
  %v8 = stablehlo.broadcast_in_dim %v7, dims = [] : (tensor<f32>) -> tensor<1x1xf32>
  %v9 = stablehlo.divide %v6, %v8 : tensor<1x1xf32>
  %v10 = stablehlo.constant dense<0x3727C5AC> : tensor<f32>
  %v11 = stablehlo.broadcast_in_dim %v10, dims = [] : (tensor<f32>) -> tensor<1x1xf32>
  %v12 = stablehlo.add %v9, %v11 : tensor<1x1xf32>
  %v13 = stablehlo.rsqrt %v12 : tensor<1x1xf32>
  %v14 = stablehlo.reshape %v13 : (tensor<1x1xf32>) -> tensor<f32>
  %v15 = stablehlo.broadcast_in_dim %v14, dims = [] : (tensor<f32>) -> tensor<1x64xf32>
  %v16 = stablehlo.multiply %v2, %v15 : tensor<1x64xf32>
  %v18 = stablehlo.convert %v17 : (tensor<64xbf16>) -> tensor<64xf32>
  %v19 = stablehlo.broadcast_in_dim %v18, dims = [1] : (tensor<64xf32>) -> tensor<1x64xf32>
  %v20 = stablehlo.multiply %v16, %v19 : tensor<1x64xf32>
  %v22 = tensor.empty() : tensor<512x64xbf16>
  %v23 = linalg.unpack %v21 outer_dims_perm = [0, 1] inner_dims_pos = [0, 1] inner_tiles = [8, 1] into %v22 : tensor<64x64x8x1xbf16> -> tensor<512x64xbf16>
  %v24 = stablehlo.convert %v23 : (tensor<512x64xbf16>) -> tensor<512x64xf32>
  %v25 = stablehlo.dot_general %v20, %v24, contracting_dims = [1] x [1] : (tensor<1x64xf32>, tensor<512x64xf32>) -> tensor<1x512xf32>
  return %v25 : tensor<1x512xf32> // output
}
