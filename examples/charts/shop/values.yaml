greeting: hello
stock: 3
