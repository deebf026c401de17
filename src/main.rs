fn main() {
    parity::main(std::env::args_os().collect())
}
