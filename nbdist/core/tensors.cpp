#include "tensors.hpp"

#include <nanobind/ndarray.h>

#include "numpy_api.hpp"
#include "operand.hpp"

namespace nb = nanobind;

namespace nbdist::python {
namespace {

using Tensor = nb::dlpack::dltensor;

// The start of DLPackExchangeAPI, in version 1.
struct ExchangeApi {
  uint32_t major_version, minor_version;
  void* other_members[4];
  int (*describe_tensor)(PyObject*, Tensor*);
};

class TensorReader {
 public:
  TensorReader() {
    const auto torch = nb::module_::import_("torch");
    tensor_type_ = torch.attr("Tensor");
    parameter_type_ = torch.attr("nn").attr("Parameter");
    api_ = static_cast<const ExchangeApi*>(
        nb::cast<nb::capsule>(tensor_type_.attr("__dlpack_c_exchange_api__"))
            .data("dlpack_exchange_api"));
  }

  // Returns a NumPy view of a plain, strided CPU tensor of a real floating-point dtype, or null.
  nb::object view_tensor(nb::handle object) const {
    Tensor tensor;
    if (api_->major_version != 1 ||
        !(object.type().is(tensor_type_) || object.type().is(parameter_type_)))
      return {};
    if (api_->describe_tensor(object.ptr(), &tensor) != 0) {
      PyErr_Clear();  // it is sparse, for example
      return {};
    }
    if (tensor.device.device_type != nb::device::cpu::value || tensor.ndim > NPY_MAXDIMS) return {};
    npy_intp shape[NPY_MAXDIMS], strides[NPY_MAXDIMS];
    bool is_empty = false;
    for (int axis = 0; axis < tensor.ndim; ++axis) {
      shape[axis] = tensor.shape[axis];
      strides[axis] = tensor.strides[axis] * (tensor.dtype.bits / 8);
      is_empty |= shape[axis] == 0;
    }
    PyArray_Descr* dtype = tensor.data || is_empty ? create_dtype(tensor.dtype) : nullptr;
    if (!dtype) return {};
    auto array = nb::steal(PyArray_NewFromDescr(
        &PyArray_Type, dtype, tensor.ndim, shape, strides,
        static_cast<std::byte*>(tensor.data) + tensor.byte_offset, NPY_ARRAY_WRITEABLE, nullptr));
    if (!array || PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(array.ptr()),
                                        object.inc_ref().ptr()) != 0)
      throw nb::python_error();
    return array;
  }

 private:
  static PyArray_Descr* create_dtype(nb::dlpack::dtype dtype) {
    using enum nb::dlpack::dtype_code;
    if (dtype.code == uint8_t(Bfloat) && dtype.bits == 16)
      return reinterpret_cast<PyArray_Descr*>(get_bfloat16().release().ptr());
    if (dtype.code != uint8_t(Float)) return nullptr;
    return PyArray_DescrFromType(dtype.bits == 16   ? NPY_HALF
                                 : dtype.bits == 32 ? NPY_FLOAT
                                                    : NPY_DOUBLE);
  }

  nb::object tensor_type_, parameter_type_;
  const ExchangeApi* api_;
};

}  // namespace

nb::object view_tensors(nb::list tensors) {
  const TensorReader reader;
  nb::list arrays;
  for (nb::handle tensor : tensors) {
    const auto array = reader.view_tensor(tensor);
    if (!array) return nb::none();
    arrays.append(array);
  }
  return Operand(arrays, true).payload().may_overlap() ? nb::none() : nb::object(arrays);
}

std::optional<uint64_t> hash_dense_layouts(nb::list tensors) {
  const Operand operand(view_tensors(tensors), false);
  if (!operand) return std::nullopt;
  const Payload& payload = operand.payload();
  const bool is_dense = std::ranges::all_of(payload.arrays(), &Array::contiguous) ||
                        !payload.flatten_in_memory_order().empty();
  if (!is_dense) return std::nullopt;
  return Fingerprint().add(payload.hash_shapes()).add(payload.hash_strides());
}

}  // namespace nbdist::python
