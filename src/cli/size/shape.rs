//! Parses the shape of a batch, as people write it or as PyTorch prints it.

/// The number of elements in all the tensors of one batch.
#[derive(Clone, Copy)]
pub struct Shape(u64);

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum ElementType {
    #[value(alias = "bool", alias = "int8", alias = "torch.uint8", alias = "torch.bool")]
    Uint8,
    #[value(alias = "half", alias = "fp16", alias = "int16", alias = "torch.float16")]
    Float16,
    #[value(alias = "bf16", alias = "torch.bfloat16")]
    Bfloat16,
    #[value(alias = "float", alias = "fp32", alias = "int32", alias = "torch.float32")]
    Float32,
    #[value(alias = "long", alias = "torch.int64")]
    Int64,
    #[value(alias = "double", alias = "torch.float64")]
    Float64,
}

impl Shape {
    pub fn parse(text: &str) -> Result<Self, String> {
        let elements = |tensor: &str| {
            let sizes = tensor.trim().trim_start_matches("torch.Size").trim_matches(['(', '[', ']', ')', ',']);
            let mut sizes = sizes.split(['x', 'X', '×', '*', ',']).map(|size| size.trim().parse::<u64>().ok());
            sizes.try_fold(1_u64, |product, size| product.checked_mul(size.filter(|&size| size > 0)?))
        };
        let total = text.split('+').try_fold(0_u64, |sum, tensor| sum.checked_add(elements(tensor)?));
        total.map(Self).ok_or("expected a shape such as 32x3x224x224, with no 0; for a size, use --batch-bytes".into())
    }

    pub fn bytes(self, element: ElementType) -> u64 {
        self.0.saturating_mul(match element {
            ElementType::Uint8 => 1,
            ElementType::Float16 | ElementType::Bfloat16 => 2,
            ElementType::Float32 => 4,
            ElementType::Int64 | ElementType::Float64 => 8,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shape_is_read_in_its_usual_spellings() {
        let elements = |text| Shape::parse(text).ok().map(|shape| shape.0);
        for text in ["2x3x4", "2 × 3 × 4", "2*12", "(2, 3, 4)", "torch.Size([2, 3, 4])", "(24,)", "2x10+4"] {
            assert_eq!(elements(text), Some(24), "{text}");
        }
        for text in ["", "2x", "2x0", "2x-1", "147MiB", "99999999999x99999999999"] {
            assert_eq!(elements(text), None, "{text}");
        }
    }
}
