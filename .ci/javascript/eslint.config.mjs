import js from "@eslint/js";

export default [
  js.configs.recommended,
  {
    rules: {
      // TypeScript checks names, and knows those of the browser and of Node.
      "no-undef": "off",
      eqeqeq: "error",
      "no-var": "error",
      "prefer-const": "error",
      "no-restricted-properties": [
        "error",
        ...["innerHTML", "outerHTML", "insertAdjacentHTML"].map((property) => ({
          property,
          message: "Names, labels and errors must stay text.",
        })),
      ],
    },
  },
];
