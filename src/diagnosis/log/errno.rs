//! The ways in which programs spell an errno.

use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Errno {
    Eperm,
    Enoent,
    Eagain,
    Enomem,
    Eacces,
    Efault,
    Eexist,
    Einval,
    Enfile,
    Emfile,
    Efbig,
    Enospc,
    Erofs,
    Enosys,
    Edquot,
}

/// Each errno with its number and the texts of glibc and musl. ENFILE's text begins with EMFILE's, so ENFILE is first.
const ALL: [(Errno, u8, &[&str]); 15] = [
    (Errno::Eperm, 1, &["operation not permitted"]),
    (Errno::Enoent, 2, &["no such file or directory"]),
    (Errno::Eagain, 11, &["resource temporarily unavailable"]),
    (Errno::Enomem, 12, &["cannot allocate memory", "not enough space"]),
    (Errno::Eacces, 13, &["permission denied"]),
    (Errno::Efault, 14, &["bad address"]),
    (Errno::Eexist, 17, &["file exists"]),
    (Errno::Einval, 22, &["invalid argument"]),
    (Errno::Enfile, 23, &["too many open files in system"]),
    (Errno::Emfile, 24, &["too many open files", "no file descriptors available"]),
    (Errno::Efbig, 27, &["file too large"]),
    (Errno::Enospc, 28, &["no space left on device"]),
    (Errno::Erofs, 30, &["read-only file system"]),
    (Errno::Enosys, 38, &["function not implemented"]),
    (Errno::Edquot, 122, &["disk quota exceeded"]),
];

pub struct Spelling {
    /// In lower case and without spaces.
    pub text: String,
    pub errno: Errno,
    /// Whether the spelling counts as an errno anywhere. If not, it counts only right after a known error text.
    pub stands_alone: bool,
}

pub fn spellings() -> Vec<Spelling> {
    let mut all = Vec::new();
    for (errno, number, texts) in ALL {
        let numbered = ["errno", "errno=", "errno:", "oserror"].map(|word| format!("{word}{number}"));
        let worded = texts.iter().map(|text| text.replace(' ', "")).chain([format!("{errno:?}").to_lowercase()]);
        all.extend(worded.chain(numbered).map(|text| Spelling { text, errno, stands_alone: true }));
        // PyTorch prints "TEXT (NUMBER)". Matching drops non-ASCII text, so in some locales only the number is left.
        all.push(Spelling { text: format!("({number})"), errno, stands_alone: false });
    }
    all
}
