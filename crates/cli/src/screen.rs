//! The whole terminal, for a view that redraws itself. It is put back as it was when dropped.

use std::io::{stdin, stdout};

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::termios::{self, LocalModes, OptionalActions, SpecialCodeIndex, Termios};

/// The alternate screen, without a cursor and without wrapping of long lines.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";

pub struct Screen {
    /// Unset when standard input is no terminal.
    modes: Option<Termios>,
}

impl Screen {
    pub fn open() -> Self {
        let modes = termios::tcgetattr(stdin()).ok();
        if let Some(mut by_key) = modes.clone() {
            by_key.local_modes -= LocalModes::ICANON | LocalModes::ECHO;
            by_key.special_codes[SpecialCodeIndex::VMIN] = 0;
            by_key.special_codes[SpecialCodeIndex::VTIME] = 0;
            let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &by_key);
        }
        let _ = write(ENTER);
        Self { modes }
    }

    pub fn rows(&self) -> usize {
        let rows = termios::tcgetwinsize(stdout()).map_or(0, |size| size.ws_row);
        if rows == 0 { 24 } else { rows.into() }
    }

    /// How far the keys pressed since the last call move down, and whether one asks to quit.
    pub fn keys(&self) -> (isize, bool) {
        let mut typed = [0; 64];
        let length = self.modes.as_ref().and_then(|_| rustix::io::read(stdin(), &mut typed).ok());
        let typed = &typed[..length.unwrap_or(0)];
        // The arrow keys send sequences that end in A and B.
        let step = |key: &u8| isize::from(b"jB".contains(key)) - isize::from(b"kA".contains(key));
        (typed.iter().map(step).sum(), typed.contains(&b'q'))
    }

    pub fn draw(&self, text: &str) -> Result<()> {
        let has_colour = anstream::AutoStream::choice(&stdout()) != anstream::ColorChoice::Never;
        let text = if has_colour {
            text.to_owned()
        } else {
            anstream::adapter::strip_str(text).to_string()
        };
        let lines: Vec<_> =
            text.lines().take(self.rows()).map(|line| format!("\x1b[K{line}")).collect();
        Ok(write(&format!("\x1b[H{}\x1b[J", lines.join("\n")))?)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = write(LEAVE);
        if let Some(modes) = &self.modes {
            let _ = termios::tcsetattr(stdin(), OptionalActions::Flush, modes);
        }
    }
}

fn write(text: &str) -> std::io::Result<()> {
    let mut out = stdout().lock();
    std::io::Write::write_all(&mut out, text.as_bytes())?;
    std::io::Write::flush(&mut out)
}

/// Whether standard output is a pipe that nobody reads any more.
pub fn is_output_closed() -> bool {
    let out = stdout();
    let mut watched = [PollFd::new(&out, PollFlags::empty())];
    poll(&mut watched, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}
