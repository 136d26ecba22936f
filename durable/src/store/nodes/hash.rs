//! The hash by which Citus places a row.

/// What Postgres's `hashtext` gives on a little-endian server. It is a variant of Bob Jenkins's lookup3.
pub(super) fn hashtext(text: &str) -> i32 {
    let (blocks, rest) = text.as_bytes().as_chunks::<12>();
    let mut state = [0x9e37_79b9_u32.wrapping_add(text.len() as u32).wrapping_add(3_923_095); 3];
    for block in blocks {
        add(&mut state, block);
        for (round, bits) in [4, 6, 8, 16, 19, 4].into_iter().enumerate() {
            let [this, next, previous] = [round % 3, (round + 1) % 3, (round + 2) % 3];
            state[this] = state[this].wrapping_sub(state[previous]) ^ state[previous].rotate_left(bits);
            state[previous] = state[previous].wrapping_add(state[next]);
        }
    }
    // The last block leaves out the lowest byte of its third word.
    let mut last = [0; 12];
    rest.iter().enumerate().for_each(|(at, byte)| last[at + at / 8] = *byte);
    add(&mut state, &last);
    for (round, bits) in [14, 11, 25, 16, 4, 14, 24].into_iter().enumerate() {
        let [this, previous] = [(round + 2) % 3, (round + 1) % 3];
        state[this] = (state[this] ^ state[previous]).wrapping_sub(state[previous].rotate_left(bits));
    }
    state[2].cast_signed()
}

fn add(state: &mut [u32; 3], block: &[u8; 12]) {
    for (word, bytes) in state.iter_mut().zip(block.as_chunks().0) {
        *word = word.wrapping_add(u32::from_le_bytes(*bytes));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected values are what Postgres gives.
    #[test]
    fn every_length_of_the_last_block_hashes_as_in_postgres() {
        let text = "ordér-0123456789/abcdefghijklmnop";
        let hashes: Vec<i32> = (5..=26).map(|length| hashtext(&text[..length])).collect();
        assert_eq!(
            hashes,
            [
                -917375555,
                704245014,
                1548718836,
                557419309,
                292555500,
                1918791324,
                1817343036,
                588315835,
                540561452,
                -1396784231,
                -746838215,
                -2020822567,
                66984851,
                1336198333,
                -40183588,
                1985461282,
                1026591922,
                598193404,
                -587350727,
                256747171,
                -145082202,
                351836449
            ]
        );
    }
}
