#include "operand.hpp"

#define NBDIST_DEFINES_NUMPY_API
#include "numpy_api.hpp"
#include "result_pool.hpp"

namespace nb = nanobind;

namespace nbdist {
namespace {

PyArray_Descr* bfloat16;

PyArrayObject* as_array(PyObject* object) { return reinterpret_cast<PyArrayObject*>(object); }

std::optional<DType> get_dtype(PyArrayObject* array) {
  using enum DType::Kind;
  const auto make_dtype = [&](DType::Kind kind) {
    return DType{kind, uint8_t(PyArray_ITEMSIZE(array))};
  };
  const int type = PyArray_TYPE(array);
  if (PyArray_ISBYTESWAPPED(array)) return std::nullopt;
  if (type == NPY_FLOAT || type == NPY_DOUBLE || type == NPY_HALF) return make_dtype(real);
  if (PyTypeNum_ISSIGNED(type)) return make_dtype(signed_integer);
  if (PyTypeNum_ISUNSIGNED(type)) return make_dtype(unsigned_integer);
  if (type == NPY_BOOL) return make_dtype(boolean);
  if (type == NPY_CFLOAT || type == NPY_CDOUBLE) return make_dtype(complex);
  if (PyArray_EquivTypes(PyArray_DESCR(array), bfloat16)) return make_dtype(bfloat);
  return std::nullopt;
}

bool describe_array(PyObject* object, bool writable, Array& description) {
  if (!PyArray_CheckExact(object)) return false;
  PyArrayObject* array = as_array(object);
  const auto dtype = get_dtype(array);
  if (!dtype || (writable && !PyArray_ISWRITEABLE(array))) return false;
  const size_t axis_count = PyArray_NDIM(array);
  description = {.data = static_cast<std::byte*>(PyArray_DATA(array)),
                 .bytes = dtype->bytes,
                 .dtype = *dtype,
                 .contiguous = bool(PyArray_IS_C_CONTIGUOUS(array)),
                 .shape = {PyArray_DIMS(array), axis_count},
                 .strides = {PyArray_STRIDES(array), axis_count}};
  for (ssize_t length : description.shape) description.bytes *= length;
  return true;
}

}  // namespace

void import_numpy() {
  if (_import_array() < 0) throw nb::python_error();
  nb::list fields;
  fields.append(nb::make_tuple("bfloat16", "u2"));
  if (!PyArray_DescrConverter(fields.ptr(), &bfloat16)) throw nb::python_error();
}

nb::object get_bfloat16() { return nb::borrow(reinterpret_cast<PyObject*>(bfloat16)); }

Operand::Operand(nb::handle x, bool writable)
    : is_list_(PyList_CheckExact(x.ptr())),
      is_sequence_(is_list_ || PyTuple_CheckExact(x.ptr())),
      owner_(is_list_ ? nb::tuple(x) : nb::borrow(x)) {
  if (is_sequence_) sequence_arrays_.resize(PyTuple_GET_SIZE(owner_.ptr()));
  const auto arrays = is_sequence_ ? std::span(sequence_arrays_) : std::span(&single_array_, 1);
  for (size_t index = 0; index < arrays.size(); ++index)
    if (!describe_array(get_item(index), writable, arrays[index])) return;
  payload_.emplace(arrays);
}

nb::object Operand::allocate_like() const {
  ResultBuilder result(*this);
  for (size_t index = 0; index < payload_->arrays().size(); ++index) {
    const PooledAllocation pool(payload_->arrays()[index].bytes);
    result.append_array(PyArray_NewLikeArray(as_array(get_item(index)), NPY_KEEPORDER, nullptr, 0));
  }
  return result.finish();
}

Operand::ResultBuilder::ResultBuilder(const Operand& prototype) : prototype_(prototype) {
  if (prototype.is_sequence_) value_ = nb::list();
}

std::byte* Operand::ResultBuilder::allocate_array(size_t index, size_t row_count) {
  PyArrayObject* input_array = as_array(prototype_.get_item(index));
  npy_intp shape[NPY_MAXDIMS];
  std::copy_n(PyArray_DIMS(input_array), PyArray_NDIM(input_array), shape);
  shape[0] = row_count;
  const PooledAllocation pool(row_count * prototype_.payload().arrays()[index].row_bytes());
  Py_INCREF(PyArray_DESCR(input_array));  // the new array steals this reference
  PyObject* new_array = PyArray_SimpleNewFromDescr(std::max(PyArray_NDIM(input_array), 1), shape,
                                                   PyArray_DESCR(input_array));
  append_array(new_array);
  return static_cast<std::byte*>(PyArray_DATA(as_array(new_array)));
}

void Operand::ResultBuilder::append_array(PyObject* new_array) {
  if (!new_array) throw nb::python_error();
  if (prototype_.is_sequence_)
    nb::borrow<nb::list>(value_).append(nb::steal(new_array));
  else
    value_ = nb::steal(new_array);
}

nb::object Operand::ResultBuilder::finish() {
  if (prototype_.is_sequence_ && !prototype_.is_list_) return nb::tuple(value_);
  return std::move(value_);
}

}  // namespace nbdist
