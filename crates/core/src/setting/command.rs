//! Commands that are ready to paste: each word quoted, and run in the right namespace.

use std::fmt::Display;

use crate::text::shell_word;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Command(String);

/// Like `format!`, but a shell reads each argument as one plain word.
#[doc(hidden)]
#[macro_export]
macro_rules! quoted_command {
    ($line:literal $(, $word:expr)* $(,)?) => {
        // `concat!` keeps `{name}` from taking a variable unquoted.
        $crate::setting::Command::already_quoted(
            format!(concat!($line) $(, $crate::setting::Word::quoted(&$word))*)
        )
    };
}
pub use quoted_command as command;

pub trait Word {
    fn quoted(&self) -> String;
}

impl<T: Display + ?Sized> Word for T {
    fn quoted(&self) -> String {
        shell_word(&self.to_string())
    }
}

impl Word for Command {
    fn quoted(&self) -> String {
        self.0.clone()
    }
}

impl Command {
    pub fn already_quoted(line: String) -> Self {
        Self(line)
    }

    pub fn words(words: impl IntoIterator<Item = impl Word>) -> Self {
        Self(words.into_iter().map(|word| word.quoted()).collect::<Vec<_>>().join(" "))
    }
}

impl From<&'static str> for Command {
    fn from(line: &'static str) -> Self {
        Self(line.to_owned())
    }
}

impl From<Command> for String {
    fn from(command: Command) -> Self {
        command.0
    }
}

/// How to get into a network namespace.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Netns {
    /// The caller's own.
    Own,
    Name(String),
    Path(String),
    Pid(String),
    /// Nothing leads there.
    Unknown,
}

impl Netns {
    /// From a name, a path or a pid, as `--netns` and plans give it.
    pub fn given(spec: Option<&str>) -> Self {
        match spec.map(str::to_owned) {
            None => Netns::Own,
            Some(path) if path.contains('/') => Netns::Path(path),
            Some(pid) if pid.parse::<u32>().is_ok() => Netns::Pid(pid),
            Some(name) => Netns::Name(name),
        }
    }

    /// The reverse of [`Self::given`].
    pub(crate) fn spec(&self) -> Option<Option<String>> {
        match self {
            Netns::Own => Some(None),
            Netns::Name(spec) | Netns::Path(spec) | Netns::Pid(spec) => Some(Some(spec.clone())),
            Netns::Unknown => None,
        }
    }

    pub fn run(&self, command: Command) -> Command {
        match self {
            Netns::Own | Netns::Unknown => command,
            Netns::Name(name) => command!("ip netns exec {} {}", name, command),
            Netns::Path(path) => command!("nsenter --net={} {}", path, command),
            Netns::Pid(pid) => command!("nsenter -n -t {} {}", pid, command),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_are_quoted_once_and_a_namespace_is_entered_the_way_it_was_given() {
        let run = |spec| Netns::given(Some(spec)).run(command!("ethtool -S {}", "$(id)")).0;
        assert_eq!(run("my ns"), "ip netns exec 'my ns' ethtool -S '$(id)'");
        assert_eq!(run("412"), "nsenter -n -t 412 ethtool -S '$(id)'");
        assert_eq!(run("/run/x"), "nsenter --net=/run/x ethtool -S '$(id)'");
    }
}
