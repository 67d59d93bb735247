apiVersion: v2
name: shop
description: A front that calls its back. Both run the built-in busybox.
version: 0.1.0
