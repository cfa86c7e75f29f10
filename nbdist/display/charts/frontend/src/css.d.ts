// The bundler loads a style sheet as its text.
declare module "*.css" {
  const text: string;
  export default text;
}
