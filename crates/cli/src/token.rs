//! The shared secret of the agent and the probes.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{env, fmt};

use anyhow::{Context, Result, ensure};
use dropsleuth_core::text::shell_word;
use subtle::ConstantTimeEq;

const VARIABLE: &str = "DROPSLEUTH_TOKEN";
const SHORTEST: usize = 12;
const LONGEST: usize = 4096;

#[derive(clap::Args, Default)]
pub struct TokenArgs {
    /// Read the shared secret from this file, and not from DROPSLEUTH_TOKEN
    #[arg(long, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
}

impl TokenArgs {
    /// `None` when there is no file and the variable is unset or blank.
    pub fn load(&self) -> Result<Option<Token>> {
        match (&self.token_file, env::var_os(VARIABLE)) {
            (Some(path), _) => read(path)
                .map(Some)
                .with_context(|| format!("cannot use the token file {}", path.display())),
            (None, Some(value)) => Token::parse(value.as_encoded_bytes())
                .with_context(|| format!("cannot use {VARIABLE}")),
            (None, None) => Ok(None),
        }
    }
}

fn read(path: &Path) -> Result<Token> {
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    let found = file.metadata()?;
    dropsleuth_input::decoded(file).take(LONGEST as u64 + 1).read_to_end(&mut bytes)?;
    let token = Token::parse(&bytes)?.context("it is empty")?;
    ensure!(
        !found.is_file() || found.permissions().mode() & 0o066 == 0,
        "other users can read or change it; run: chmod 600 {}",
        shell_word(&path.to_string_lossy())
    );
    Ok(token)
}

/// One line of text without control characters. It has no `Display`, and `Debug` hides it.
#[derive(Clone)]
pub struct Token(String);

impl Token {
    fn parse(bytes: &[u8]) -> Result<Option<Self>> {
        ensure!(bytes.len() <= LONGEST, "it is longer than {LONGEST} bytes");
        let text = String::from_utf8_lossy(bytes);
        let text = text.trim();
        ensure!(!text.contains(char::REPLACEMENT_CHARACTER), "it is not UTF-8 text");
        ensure!(!text.contains(char::is_control), "a token is one line of plain text");
        ensure!(
            text.is_empty() || text.chars().count() >= SHORTEST,
            "it is too short: a token needs {SHORTEST} characters; `openssl rand -hex 16` makes one"
        );
        Ok((!text.is_empty()).then(|| Self(text.to_owned())))
    }

    /// Takes the same time wherever `offered` differs.
    pub fn matches(&self, offered: &[u8]) -> bool {
        self.0.as_bytes().ct_eq(offered).into()
    }

    /// For a request header or a key, never for a message.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(hidden)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_saved_by_any_editor_is_the_same() {
        for saved in ["s3cret-s3cret", "s3cret-s3cret\r\n\r\n", "\n  s3cret-s3cret \t"] {
            let token = Token::parse(saved.as_bytes()).unwrap().unwrap();
            assert_eq!(token.expose(), "s3cret-s3cret");
            assert!(token.matches(b"s3cret-s3cret"));
            assert!(
                ![&b"s3cret-s3cre"[..], b"S3cret-s3cret", b""].iter().any(|it| token.matches(it))
            );
            assert!(!format!("{token:?}").contains("s3cret"));
        }
    }

    #[test]
    fn a_bad_token_is_refused_without_being_shown() {
        assert!(Token::parse(b" \r\n").unwrap().is_none());
        for bad in
            [b"s3cret\nand more".as_slice(), b"s3cret", b"s3cret\xff", &b"s3cret".repeat(1000)]
        {
            assert!(!Token::parse(bad).unwrap_err().to_string().contains("s3cret"));
        }
    }

    #[test]
    fn a_file_must_be_its_owners_alone() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "s3cret-s3cret").unwrap();
        for (mode, is_taken) in [(0o600, true), (0o400, true), (0o640, false), (0o604, false)] {
            file.as_file().set_permissions(PermissionsExt::from_mode(mode)).unwrap();
            assert_eq!(read(file.path()).is_ok(), is_taken, "{mode:o}");
        }
    }
}
