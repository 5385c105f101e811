// Compiles only if adapters/xla/ffi.h agrees with jaxlib's header. test_jax.py runs the compiler.
#include <xla/ffi/api/c_api.h>

#include "xla/ffi.h"

namespace treadle::xla::ffi {

#define SAME_FIELD(Ours, ours, Theirs, theirs)                                \
  static_assert(offsetof(Ours, ours) == offsetof(XLA_FFI_##Theirs, theirs) && \
                sizeof(Ours::ours) == sizeof(XLA_FFI_##Theirs::theirs))
#define SAME_NUMBER(ours, theirs) static_assert(static_cast<int>(ours) == int{XLA_FFI_##theirs})
// XLA refuses a record of ours that is shorter than it expects.
#define LONG_ENOUGH(Ours, Theirs) static_assert(sizeof(Ours) >= XLA_FFI_##Theirs##_STRUCT_SIZE)

SAME_NUMBER(kMajorVersion, API_MAJOR);
SAME_NUMBER(kPropertiesQuery, Extension_Metadata);
SAME_NUMBER(kExecuteStage, ExecutionStage_EXECUTE);
SAME_NUMBER(kTextAttribute, AttrType_STRING);
SAME_NUMBER(kFitsCommandBuffers, HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE);
SAME_NUMBER(Code::kInvalidArgument, Error_Code_INVALID_ARGUMENT);
SAME_NUMBER(Code::kUnimplemented, Error_Code_UNIMPLEMENTED);
SAME_NUMBER(Code::kInternal, Error_Code_INTERNAL);
SAME_NUMBER(Element::kBool, DataType_PRED);
SAME_NUMBER(Element::kUInt8, DataType_U8);
SAME_NUMBER(Element::kInt32, DataType_S32);
SAME_NUMBER(Element::kInt64, DataType_S64);
SAME_NUMBER(Element::kFloat16, DataType_F16);
SAME_NUMBER(Element::kBFloat16, DataType_BF16);
SAME_NUMBER(Element::kFloat32, DataType_F32);
SAME_NUMBER(Element::kFloat64, DataType_F64);

// Its name differs between versions.
using XLA_FFI_Link = decltype(XLA_FFI_Metadata_Extension::extension_base);
SAME_FIELD(Extension, kind, Link, type);
SAME_FIELD(Head, bytes, CallFrame, struct_size);
SAME_FIELD(Head, extension, CallFrame, extension_start);
SAME_FIELD(Version, major, Api_Version, major_version);
SAME_FIELD(Version, minor, Api_Version, minor_version);
LONG_ENOUGH(Version, Api_Version);
SAME_FIELD(Properties, version, Metadata, api_version);
SAME_FIELD(Properties, traits, Metadata, traits);
SAME_FIELD(PropertiesQuery, answer, Metadata_Extension, metadata);

SAME_FIELD(FailureText, message, Error_Create_Args, message);
SAME_FIELD(FailureText, code, Error_Create_Args, errc);
LONG_ENOUGH(FailureText, Error_Create_Args);
SAME_FIELD(Query<void*>, context, Stream_Get_Args, ctx);
SAME_FIELD(Query<void*>, answer, Stream_Get_Args, stream);
LONG_ENOUGH(Query<void*>, Stream_Get_Args);
SAME_FIELD(Query<std::int32_t>, context, DeviceOrdinal_Get_Args, ctx);
SAME_FIELD(Query<std::int32_t>, answer, DeviceOrdinal_Get_Args, device_ordinal);
LONG_ENOUGH(Query<std::int32_t>, DeviceOrdinal_Get_Args);
SAME_FIELD(Functions, version, Api, api_version);
SAME_FIELD(Functions, fail, Api, XLA_FFI_Error_Create);
SAME_FIELD(Functions, stream, Api, XLA_FFI_Stream_Get);
SAME_FIELD(Functions, device, Api, XLA_FFI_DeviceOrdinal_Get);

SAME_FIELD(Buffer, element, Buffer, dtype);
SAME_FIELD(Buffer, data, Buffer, data);
SAME_FIELD(Buffer, rank, Buffer, rank);
SAME_FIELD(Buffer, dims, Buffer, dims);
SAME_FIELD(Buffers, count, Args, size);
SAME_FIELD(Buffers, items, Args, args);
SAME_FIELD(Buffers, count, Rets, size);
SAME_FIELD(Buffers, items, Rets, rets);
SAME_FIELD(Text, data, ByteSpan, ptr);
SAME_FIELD(Text, size, ByteSpan, len);
SAME_FIELD(Attributes, count, Attrs, size);
SAME_FIELD(Attributes, kinds, Attrs, types);
SAME_FIELD(Attributes, names, Attrs, names);
SAME_FIELD(Attributes, values, Attrs, attrs);
SAME_FIELD(Call, functions, CallFrame, api);
SAME_FIELD(Call, context, CallFrame, ctx);
SAME_FIELD(Call, stage, CallFrame, stage);
SAME_FIELD(Call, arguments, CallFrame, args);
SAME_FIELD(Call, results, CallFrame, rets);
SAME_FIELD(Call, attributes, CallFrame, attrs);

}  // namespace treadle::xla::ffi
